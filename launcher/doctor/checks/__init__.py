"""The checks by name, in the order in which they run."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial

from launcher.doctor.checks import kernels, resources, training
from launcher.doctor.machine import Machine
from launcher.doctor.results import CheckFailedError, CheckSkippedError, Result, verdict
from launcher.doctor.settings import Settings
from launcher.errors import UserError, did_you_mean
from launcher.options.optimizer import optimizer_names
from launcher.units import bytes_text

Check = Callable[[Machine], Result]
START = "start"


def all_checks(settings: Settings) -> dict[str, Check]:
    checks: dict[str, Check] = {"device": _uses_the_accelerator}
    checks["all_reduce"] = resources.all_reduce
    # Early, while the heap has no holes left by larger work.
    for model in resources.MODELS:
        checks[f"memory/{model}"] = partial(resources.memory, model=model)
        checks[f"speed/{model}"] = partial(resources.speed, model=model)
    for model in training.MODELS:
        for precision in settings.precisions:
            check = partial(training.losses, model=model, precision=precision)
            checks[f"losses/{model}/{precision}"] = check
    for model in training.MODELS:
        checks[f"compile/{model}"] = partial(training.compiled, model=model)
    for name in optimizer_names():
        checks[f"optimizer/{name}"] = partial(training.optimizer, name=name)
    for name in training.LAYOUTS:
        checks[f"layout/{name}"] = partial(training.layout, name=name)
    if "fp8" in settings.precisions:
        checks["layout/fp8"] = training.fp8_layout
    checks |= {"packing": training.packing, "resume": training.resume, "offload": training.offload}
    checks["kernel/trials"] = kernels.trials
    for operation in kernels.OPERATIONS:
        checks[f"kernel/{operation.rstrip('_')}"] = partial(kernels.layer, operation=operation)
    if "fp8" in settings.precisions:
        checks["kernel/fp8_matmuls"] = kernels.fp8_matmuls
    for name in optimizer_names():
        checks[f"update/{name}"] = partial(kernels.update, name=name)
    return checks


def choose_checks(settings: Settings, only: Sequence[str]) -> dict[str, Check]:
    checks = all_checks(settings)

    def covers(group: str, name: str) -> bool:
        return f"{name}/".startswith(f"{group.rstrip('/')}/")

    for group in only:
        if not any(covers(group, name) for name in (START, *checks)):
            groups = list(dict.fromkeys(name.partition("/")[0] for name in checks))
            hint = did_you_mean(group, [*groups, *checks]) or f" There are {', '.join(groups)}."
            raise UserError(f"--only: there is no check {group}.{hint}")
    return {
        name: check
        for name, check in checks.items()
        if not only or any(covers(group, name) for group in only)
    }


def run_check(check: Check, machine: Machine) -> Result:
    try:
        return check(machine)
    except CheckSkippedError as error:
        return Result("skipped", str(error))
    except (CheckFailedError, UserError) as error:
        return Result("failed", str(error))
    except Exception as error:  # one check must not take the others with it
        return Result("failed", f"{error!r}\n{traceback.format_exc()}")


def start(machine: Machine) -> Result:
    """Find the devices and start a rank. Raises UserError if the overrides don't suit them."""
    try:
        machine.look()
    except CheckFailedError as error:
        return Result("failed", str(error))
    first, sizes = machine.devices[0], "full" if machine.is_full_size else "reduced"
    return Result(
        "passed",
        f"{machine.ranks} rank(s) on {machine.device} ({first['name']}, "
        f"{bytes_text(first['memory_bytes'])}), {sizes} sizes",
    )


def _uses_the_accelerator(machine: Machine) -> Result:
    """A CPU build of torch on a GPU machine would otherwise pass every check."""
    if machine.settings.device != "auto":
        raise CheckSkippedError(f"train.device={machine.device} was given")
    if machine.device == "cpu" and machine.driver != "cpu":
        return verdict(
            False,
            f"this machine has a driver for {machine.driver}, but torch finds no such device, so "
            "the other checks run on the CPU. `python -m launcher doctor` says why",
        )
    return verdict(True, f"train.device=auto takes {machine.device}")
