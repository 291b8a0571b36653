"""Check a config, and show its model, layout, batch, memory and time.

It takes the same overrides as training, but starts nothing and needs none of
the hardware. To plan for another machine, set train.device or --accelerator.
The time is an estimate, unless you give --mfu or --tokens-per-s from a run.
"""

import argparse
import json
import logging
import math
import re
from dataclasses import replace

from launcher.cli.arguments import command_parser, number_argument
from launcher.cli.compose import compose_config
from launcher.cli.planning import as_text
from launcher.cli.planning.as_json import plan_as_json, teacher_as_json
from launcher.devices import guess_device
from launcher.errors import ConfigError, UserError
from launcher.launch.preflight import check_branch_if_here
from launcher.planning.accelerators import ACCELERATORS
from launcher.planning.duration import estimate_speed
from launcher.planning.layout_search import (
    fitting_layouts,
)
from launcher.planning.plan import (
    make_plan,
    with_vocabulary,
)
from launcher.schema import PLANNED, Config
from launcher.train.start.inputs import cached_data, check_teacher, check_weights_folder
from launcher.train.start.length_warnings import doubts_about_length, doubts_about_repeats

log = logging.getLogger(__name__)

# Data parallelism alone, which suits every model and number of ranks.
UNSPLIT = (
    *("parallel.tensor=1", "parallel.sequence=false", "parallel.context=1", "parallel.expert=1"),
    *("parallel.pipeline=1", "parallel.virtual_pipeline=1", "parallel.layers_per_stage=null"),
)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "plan",
        __doc__,
        "[options] [overrides]",
        example="experiment=pretrain_8gpu --device-memory 80GB",
    )
    add = parser.add_argument
    add(
        "--json", action="store_true", help="print the plan and the whole config as one JSON object"
    )
    add(
        "--patches",
        action="store_true",
        help="list each patch of Megatron that the run needs, with its reason",
    )
    add(
        "--device-memory",
        type=parse_size,
        metavar="SIZE",
        help="say whether the run fits in 90%% of a device of this size, and list the layouts of"
        " the same ranks that do. 80, 80GB and 80GiB all mean 80 GiB",
    )
    add(
        "--accelerator",
        type=_accelerator_name,
        metavar="NAME",
        help=f"the device to estimate the time for: {', '.join(ACCELERATORS)}. "
        "Under train.device=auto it also chooses CUDA or NPU (default: H100 on CUDA, 910B on NPU)",
    )
    speed = parser.add_mutually_exclusive_group().add_argument
    speed(
        "--mfu",
        type=number_argument(float, "above 0 and at most 1, such as 0.4", lambda mfu: 0 < mfu <= 1),
        metavar="SHARE",
        help="the share of the device's peak speed that a run has reached, such as 0.42. Use it"
        " to carry a measured speed over to more ranks",
    )
    speed(
        "--tokens-per-s",
        type=number_argument(float, "at least 0.001", lambda speed: 1e-3 <= speed < math.inf),
        metavar="N",
        help="the measured speed of all ranks together, as a run logs it. This works for any "
        "device, also a CPU",
    )
    add(
        "--sbatch",
        action="store_true",
        help="print only the batch script that a launch with hydra/launcher=slurm would submit",
    )
    return parser


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    if options.sbatch:
        if any(value for flag, value in vars(options).items() if flag != "sbatch"):
            raise UserError("--sbatch: it prints only the script. Leave out the other flags")
        from launcher.cli.hydra.sweep.sbatch import sbatch_script

        print(sbatch_script(overrides), end="")
        return 0
    config = _config(overrides, searches_layouts=bool(options.device_memory))
    device = guess_device(config.train.device)
    if options.accelerator and config.train.device == "auto":
        device = ACCELERATORS[options.accelerator].device
    check_teacher(config)
    plan = make_plan(config, device)
    speed = estimate_speed(plan, options.accelerator, options.mfu, options.tokens_per_s)
    warnings = [*plan.warnings, *check_weights_folder(config), *check_branch_if_here(config)]
    total_steps, sources = config.train.planned_steps(config.dataset.seq_length), None
    if (data := cached_data(config)) is not None:
        total_steps = data.total_steps
        sources = data.course.usage(max(total_steps, data.course.start.step), estimate=True)
        warnings += doubts_about_length(config, total_steps, data.steps_per_epoch)
        warnings += doubts_about_repeats(config, sources)
    plan = replace(plan, warnings=warnings)
    teacher = teacher_as_json(plan, total_steps, data)
    layouts = None
    if options.device_memory:
        layouts = fitting_layouts(
            with_vocabulary(config), plan.device, plan.precision, options.device_memory
        )
    if options.json:
        document = plan_as_json(plan, total_steps, speed, layouts)
        print(json.dumps(document | {"sources": sources, "teacher": teacher}, indent=2))
    else:
        as_text.print_plan(plan, total_steps, options)
        as_text.say("Teacher", *as_text.teacher_lines(teacher))
        as_text.say("Sources", *as_text.source_lines(plan, sources))
        as_text.say("Time", *as_text.time_lines(plan, total_steps, speed, options))
        if layouts is not None:
            as_text.print_layouts(plan, layouts, options.device_memory)
    for warning in plan.warnings:
        log.warning("%s", warning)
    return 0


def _config(overrides: list[str], searches_layouts: bool) -> Config:
    try:
        return compose_config(overrides, PLANNED)
    except ConfigError as error:
        if not (searches_layouts and _is_helped_by_unsplit(overrides, error)):
            raise
        advice = f"--device-memory: the search starts from a valid layout. Add {' '.join(UNSPLIT)}"
        raise ConfigError([*error.problems, advice]) from None


def _is_helped_by_unsplit(overrides: list[str], error: ConfigError) -> bool:
    problems = {problem for problem in error.problems if problem.startswith("parallel.")}
    try:
        compose_config([*overrides, *UNSPLIT], PLANNED)
    except ConfigError as left:
        problems -= set(left.problems)
    return bool(problems)


def parse_size(text: str) -> int:
    """Memory is sold in powers of two, so 80, 80GB and 80GiB are all the same."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])(?:i?B)?)?", text, re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or "G").upper())) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 512MB")
    return size


def _accelerator_name(text: str) -> str:
    names = {name.lower(): name for name in ACCELERATORS}
    if name := names.get(re.sub(r"^(nvidia|ascend)-?", "", re.sub("[ _]", "-", text.lower()))):
        return name
    raise argparse.ArgumentTypeError(
        f"{text!r} is none of {', '.join(ACCELERATORS)}. For another, give --tokens-per-s"
    )
