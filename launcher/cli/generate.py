"""Answer prompts with a run, a checkpoint or a Hugging Face model.

Without --prompt and --file it starts a chat in the terminal: /new begins again,
and Ctrl-D ends it. A model that was trained on plain text continues the prompt
instead of answering it. No file is written.
"""

import argparse
import math
from pathlib import Path

from launcher.cli.arguments import add_weights_flag, count_argument, number_argument, source_parser
from launcher.cli.source_models import (
    DEFAULT_NEW_TOKENS,
    NEW_TOKENS_HELP,
    READING_KEY,
    SYSTEM_HELP,
    SourceModels,
    add_model_flags,
    reading_options,
)
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    options.reading = _reading_options(overrides, bool(options.file))
    _check_flags(options)
    source, base = SourceModels(options).open()

    from launcher.cli.generating import session

    session.generate(options, source, base)
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = source_parser(
        "generate",
        __doc__,
        "SOURCE [--prompt TEXT]... [options]",
        example='out --prompt "Name a planet." --compare',
    )
    add = parser.add_argument
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="a prompt to answer. It can be repeated",
    )
    add(
        "--file",
        action="append",
        default=[],
        type=lambda text: Path(text).expanduser(),
        metavar="FILE",
        help="a text file with a prompt on each line, a table with a prompt column, or training "
        "data, whose last answers are left out. The overrides dataset.columns.NAME, "
        "dataset.encoding and dataset.document say how to read it",
    )
    add("--system", metavar="TEXT", help=SYSTEM_HELP)
    add_weights_flag(parser)
    add(
        "--compare",
        action="store_true",
        help="also answer with the weights that the run started from. Both models must fit on "
        "the device, and in a chat each sees its own earlier answers",
    )
    add(
        "--json",
        action="store_true",
        help="print a line of JSON for each prompt, with prompt, answer and, under --compare, "
        "base_answer",
    )
    add(
        "--max-new-tokens",
        type=count_argument,
        default=DEFAULT_NEW_TOKENS,
        metavar="N",
        help=NEW_TOKENS_HELP,
    )
    is_temperature = number_argument(
        float, "0, or 0.001 or more", lambda v: v == 0 or 1e-3 <= v < math.inf
    )
    add(
        "--temperature",
        type=is_temperature,
        metavar="T",
        help="sample at this temperature (default: always take the likeliest token). The rest of"
        " the base model's generation_config.json applies either way. If that has no top_k,"
        " transformers samples from the likeliest 50 tokens",
    )
    is_share = number_argument(float, "above 0 and at most 1", lambda value: 0 < value <= 1)
    add(
        "--top-p",
        type=is_share,
        metavar="P",
        help="sample from the likeliest tokens whose probabilities add up to P (default: the "
        "base model's setting)",
    )
    is_seed = number_argument(int, "a number from 0", lambda value: 0 <= value < 2**63)
    add("--seed", type=is_seed, metavar="N", help="a seed that makes sampling repeatable")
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
            raise UserError(f"{flag}: it needs --temperature. Without that, decoding is greedy")
    for path in options.file:
        if not path.exists():
            raise UserError(f"--file: {path} does not exist")
