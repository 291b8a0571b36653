"""Check this very config on this machine, against transformers and against one plain rank."""

import argparse
import sys
from contextlib import redirect_stdout

from launcher.cli.arguments import number_argument
from launcher.cli.compose import validate
from launcher.cli.doctor import conclude
from launcher.cli.hydra.request import Request


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m launcher verify",
        description=__doc__,
        epilog="All other arguments are those of the run: overrides, --config-dir and so on.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--layers",
        type=number_argument(int, "a whole number above 0", lambda value: value > 0),
        metavar="N",
        help="keep the first N layers (default: enough for each kind of layer)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    flags, rest = parser.parse_known_args(arguments)
    from launcher.doctor.verify.checks import verify

    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        request = Request(rest)
        request.refuse_other_flags()
        values, problems = request.values()
        report = verify(validate(values, problems), values, flags.layers)
    return conclude(report, flags.json)
