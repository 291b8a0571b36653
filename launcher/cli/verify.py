"""Check that a config trains correctly on this machine, before a long job.

It takes the same overrides as training. It runs the model's first layers on a
few rows, and compares the results with those of transformers and of a single
rank. It exits with 1 if a check fails.
"""

import argparse
import sys
from contextlib import redirect_stdout

from launcher.cli.arguments import command_parser, count_argument
from launcher.cli.compose import validate
from launcher.cli.doctor import conclude
from launcher.cli.hydra.request import Request


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "verify",
        __doc__,
        "[--layers N] [--json] [overrides]",
        example="parallel.nproc=2 parallel.tensor=2",
    )
    add = parser.add_argument
    add(
        "--layers",
        type=count_argument,
        metavar="N",
        help="keep the first N layers (default: the fewest that include each kind of layer, and "
        "at least two)",
    )
    add(
        "--json",
        action="store_true",
        help="print the report as one JSON object, and the progress on standard error",
    )
    return parser


def main(arguments: list[str]) -> int:
    flags, rest = make_parser().parse_known_args(arguments)
    from launcher.doctor.verify.checks import verify

    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        request = Request(rest)
        request.refuse_other_flags()
        values, problems = request.values()
        report = verify(validate(values, problems), values, flags.layers)
    return conclude(report, flags.json)
