"""The parsers and argument types that commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from launcher.store.manifest import WEIGHT_SECTIONS

EXAMPLE_HEADING = "example:\n  "


def command_parser(
    name: str, description: str | None, usage: str, example: str
) -> argparse.ArgumentParser:
    """`usage` and `example` are what follows the command's name."""
    program = f"python -m launcher {name}"
    return argparse.ArgumentParser(
        prog=program,
        usage=f"%(prog)s {usage}",
        description=description,
        epilog=f"{EXAMPLE_HEADING}{program} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def folder_argument(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def source_parser(
    name: str, description: str | None, usage: str, example: str
) -> argparse.ArgumentParser:
    parser = command_parser(name, description, usage, example)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=os.path.expanduser,
        help="a run, one of its checkpoint folders, a Hugging Face folder or a hub id",
    )
    return parser


def add_weights_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--weights",
        choices=WEIGHT_SECTIONS,
        default="raw",
        help="the trained weights (raw, the default), or their moving average (ema), which a run "
        "keeps under optimizer=fused_ema_adamw or with optimizer.ema_decay",
    )


def add_ignore_spec_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--ignore-spec",
        action="store_true",
        help="accept a run with its own model.spec. You state that its layers compute the same as "
        "the standard ones",
    )


def number_argument(
    kind: Callable[[str], float], wanted: str, is_valid: Callable[[float], bool]
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_valid(value := kind(text)):
            raise argparse.ArgumentTypeError(f"must be {wanted}")
        return value

    return number


count_argument = number_argument(int, "a whole number above 0", lambda value: value > 0)
