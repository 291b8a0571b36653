"""Divides this machine's devices and cores among the jobs that run side by side."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from launcher.checkpoint.run_folder import locked
from launcher.devices import guess_device
from launcher.errors import UserError
from launcher.launch.processes import physical_cores, usable_cores
from launcher.schema import Config

VISIBLE_DEVICES = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
COUNT_DEVICES = "from launcher.devices.hardware import look_for; print(look_for({!r}).devices)"

Item = TypeVar("Item")

log = logging.getLogger(__name__)
# A worker goes back to its last slot, for which it has a fork server.
_last_slot = 0


@dataclass(frozen=True)
class JobSlot:
    """What one running job has to itself."""

    devices: dict[str, str]
    cores: int
    # The processors that it is bound to. Empty: it is not bound.
    cpus: list[int]

    def variables(self, config: Config) -> dict[str, str]:
        threads = str(max(1, self.cores // config.parallel.nproc))
        return {**self.devices, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or threads}


def divide_machine(
    count: int, configs: Sequence[Config], given_variables: Collection[str], may_share: bool
) -> list[JobSlot]:
    """`given_variables` are those that the jobs set. A lack is an error unless they may share."""

    def lacks(problem: str, advice: str) -> None:
        if not may_share:
            raise UserError(f"sweep.parallel: {problem}. {advice}")
        log.warning("Jobs will share devices or cores: %s.", problem)

    devices: list[dict[str, str]] = [{} for _ in range(count)]
    has_accelerator = False
    for kind, variable in VISIBLE_DEVICES.items():
        ranks = [config.parallel.nproc for config in configs if _may_train_on(kind, config)]
        if not ranks or not (visible := _visible_devices(kind)):
            continue
        has_accelerator, needed = True, min(max(ranks), len(visible))
        if variable in given_variables:
            lacks(
                f"the jobs set {variable} themselves",
                "Set it in the shell instead, and the sweep divides those devices among the jobs",
            )
            continue
        if count * max(ranks) > len(visible):
            lacks(
                f"{count} jobs at a time need {count * max(ranks)} {kind.upper()} devices, "
                f"and {len(visible)} can be seen",
                "Lower it, or let jobs share devices with hydra/launcher=joblib",
            )
        for own, share in zip(devices, _shares(visible, count, needed), strict=True):
            own[variable] = ",".join(share)
    cores = physical_cores()
    if len(cores) < count:
        cores = [[cpu] for core in cores for cpu in core]
    if len(cores) < count and not has_accelerator:
        lacks(f"{count} jobs at a time need a core each, and there are {len(cores)}", "Lower it")
    # The system knows better than we do which cores lie near a device.
    binds = sys.platform == "linux" and not has_accelerator and len(cores) >= count
    cpus = [[cpu for core in share for cpu in core if binds] for share in _shares(cores, count, 1)]
    each = max(1, usable_cores() // count)
    return [JobSlot(own, each, bound) for own, bound in zip(devices, cpus, strict=True)]


def _shares(items: Sequence[Item], count: int, least: int) -> list[Sequence[Item]]:
    """Equal shares, so that a job computes the same in any. They repeat if there are too few."""
    size = max(least, len(items) // count)
    starts = (size * (index % (len(items) // size)) for index in range(count))
    return [items[start : start + size] for start in starts]


def _may_train_on(kind: str, config: Config) -> bool:
    if (device := guess_device(config.train.device)) == "cpu" and config.train.device == "auto":
        # A rank asks torch_npu, and not the driver's files.
        return kind == "npu" and find_spec("torch_npu") is not None
    return device == kind


def _visible_devices(kind: str) -> list[str]:
    """Counted by torch, as a rank would, but in a process of its own."""
    command = [sys.executable, "-P", "-c", COUNT_DEVICES.format(kind)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"train.device: the {kind.upper()} devices cannot be counted: {reason}")
    count = int(done.stdout.split()[-1])
    if listed := os.environ.get(VISIBLE_DEVICES[kind]):
        return [name.strip() for name in listed.split(",")][:count]
    return list(map(str, range(count)))


@contextmanager
def free_slot(slots: Sequence[JobSlot], locks: Path) -> Iterator[JobSlot]:
    """Holds a slot that no other worker holds, and binds this process to its cores."""
    global _last_slot
    with ExitStack() as held:
        while True:
            with suppress(UserError):
                held.enter_context(locked(locks / str(_last_slot % len(slots)), wait_seconds=0))
                break
            if not locks.is_dir():
                raise UserError(f"{locks} was removed while the sweep ran")
            _last_slot += 1
            time.sleep(0.01)
        slot = slots[_last_slot % len(slots)]
        if slot.cpus:
            os.sched_setaffinity(0, slot.cpus)
        yield slot
