"""Answer prompts with a run, a checkpoint or a Hugging Face model. Nothing is written to disk.

Without --prompt and --file it reads the prompts from the terminal, as a chat. A model that was
trained on plain text continues them.
"""

import argparse
import math
from pathlib import Path

from launcher.cli.arguments import number_argument, source_parser
from launcher.cli.source_models import (
    DEFAULT_NEW_TOKENS,
    READING_KEY,
    SourceModels,
    add_model_flags,
    reading_options,
)
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions
from launcher.store.manifest import WEIGHT_SECTIONS


def main(arguments: list[str]) -> int:
    options, overrides = _parser().parse_known_args(arguments)
    options.reading = _reading_options(overrides, bool(options.file))
    _check_flags(options)
    source, base = SourceModels(options).open()

    from launcher.cli.generating import session

    session.generate(options, source, base)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = source_parser("generate", __doc__, "SOURCE [--prompt TEXT]... [options]")
    add = parser.add_argument
    add("--prompt", action="append", default=[], metavar="TEXT", help="may be given many times")
    add(
        "--file",
        action="append",
        default=[],
        type=lambda text: Path(text).expanduser(),
        help="prompts: one a line, or rows of training data, less their last answers",
    )
    add("--system", metavar="TEXT", help="the system text of prompts that have none")
    add("--weights", choices=WEIGHT_SECTIONS, default="raw", help="default: raw")
    add("--compare", action="store_true", help="also show the base model's answer")
    add("--json", action="store_true", help="print a line of JSON for each prompt")
    add(
        "--max-new-tokens",
        type=number_argument(int, "a count", lambda value: value > 0),
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help=f"default: {DEFAULT_NEW_TOKENS}",
    )
    is_temperature = number_argument(
        float, "0, or 0.001 or more", lambda v: v == 0 or 1e-3 <= v < math.inf
    )
    add("--temperature", type=is_temperature, metavar="T", help="sample; default: greedy")
    is_share = number_argument(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
    add("--top-p", type=is_share, metavar="P", help="default: the base model's")
    is_seed = number_argument(int, "a number from 0", lambda value: 0 <= value < 2**63)
    add("--seed", type=is_seed, metavar="N", help="makes sampling repeatable")
    add_model_flags(parser)
    return parser


def _reading_options(overrides: list[str], has_file: bool) -> DatasetOptions:
    """How --file is read. The keys are those that its errors advise."""
    for word in overrides:
        if not READING_KEY.fullmatch(word):
            raise UserError(
                f"{word}: generate takes prompts as --prompt TEXT, and no keys but "
                "those that say how --file is read, such as dataset.columns.NAME. "
                "See generate --help"
            )
        if not has_file:
            raise UserError(f"{word}: it needs --file")
    return reading_options(overrides)


def _check_flags(options: argparse.Namespace) -> None:
    for flag, value in (("--top-p", options.top_p), ("--seed", options.seed)):
        if value is not None and not options.temperature:
            raise UserError(f"{flag}: answers are greedy without --temperature")
    for path in options.file:
        if not path.exists():
            raise UserError(f"--file: {path} does not exist")
