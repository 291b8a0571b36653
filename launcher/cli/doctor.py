"""Check this machine: its package versions, devices and fast kernels.

With --train it also trains small models on this node's devices, or on two CPU
ranks, and checks the results. It downloads nothing, and does not check the links
between nodes. It exits with 1 if something is missing or a check fails.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from launcher.cli.arguments import command_parser
from launcher.errors import UserError


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "doctor",
        __doc__,
        "[--train [--only CHECK]... [--json] [overrides]]",
        example="--train train.device=cuda parallel.nproc=4",
    )
    add = parser.add_argument
    add("--train", action="store_true", help="run short trainings, and check their results")
    add(
        "--json",
        action="store_true",
        help="with --train, print the report as one JSON object, and the progress on standard "
        "error",
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="CHECK",
        help="with --train, run only the start-up check and this check or group of checks, such "
        "as layout or kernel/attention. It can be repeated",
    )
    add(
        "overrides",
        nargs="*",
        help="with --train: train.device, parallel.nproc, train.precision (check only that one),"
        " optimizer and its keys (default: fused_ema_adamw), and parallel.timeout_minutes "
        "(the limit for each run, 3 by default). env.NAME, plugins, train.seed, "
        "parallel.disable_gloo_group and megatron.deterministic_mode work as in training. "
        "Other keys are refused",
    )
    return parser


def main(arguments: list[str]) -> int:
    flags = make_parser().parse_intermixed_args(arguments)
    if flags.train:
        return _prove(flags.overrides, flags.only, flags.json)
    if given := [*flags.overrides, *["--json"] * flags.json, *["--only"] * len(flags.only)]:
        raise UserError(f"{given[0].partition('=')[0]}: it needs --train")
    from launcher.doctor.installation import print_installation

    return 0 if print_installation() else 1


def _prove(overrides: list[str], only: list[str], as_json: bool) -> int:
    from launcher.cli.compose import validate
    from launcher.cli.hydra.request import Request
    from launcher.doctor.checks import choose_checks
    from launcher.doctor.machine import Machine
    from launcher.doctor.report import examine
    from launcher.doctor.settings import Settings, refuse_other_keys

    # Under --json, neither the progress nor what a plugin prints may reach standard output.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        request = Request(overrides)
        values, problems = request.values()
        if not problems:
            refuse_other_keys(request.given_keys)
        settings = Settings.of(validate(values, problems), request.given_keys)
        checks = choose_checks(settings, only)
        with Machine(settings) as machine:
            report = examine(machine, checks)
    return conclude(report, as_json)


def conclude(report: dict[str, Any], as_json: bool) -> int:
    """The exit status."""
    if as_json:
        print(json.dumps(report, indent=2))
    return 1 if any(check["status"] == "failed" for check in report["checks"]) else 0
