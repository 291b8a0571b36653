"""Show versions, devices and fast paths. With --train, prove the machine by short runs."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from launcher.errors import UserError


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m launcher doctor", description=__doc__)
    parser.add_argument("--train", action="store_true", help="train, and check the results")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CHECK",
        help="run this check, or this group of them, such as layout; can be repeated",
    )
    parser.add_argument("overrides", nargs="*", help="such as train.device=cuda parallel.nproc=4")
    flags = parser.parse_intermixed_args(arguments)
    if flags.train:
        return _prove(flags.overrides, flags.only, flags.json)
    if given := [*flags.overrides, *["--json"] * flags.json, *["--only"] * len(flags.only)]:
        raise UserError(f"{given[0].partition('=')[0]}: it goes with --train")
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
