"""The flags of `eval --answers` and `eval --tasks`. No torch."""

import argparse
from pathlib import Path

from launcher.cli.arguments import count_argument, number_argument
from launcher.cli.source_models import NEW_TOKENS_HELP, READING_KEY, SYSTEM_HELP, add_model_flags
from launcher.errors import UserError

TASKS_BATCH_SIZE = 16
# A batch of --answers has at most this many rows, and tokens of prompts and answers.
MOST_ANSWERS, TOKENS_IN_BATCH = 64, 20_000
MEMORY_ADVICE = "Try a lower --batch-size, --dtype bf16, or another --device."
ANSWERS_ONLY = ("max_new_tokens", "ignore_case", "system")
TASKS_ONLY = ("include_path", "num_fewshot", "trust_remote_code")
FOR_THE_LOSS_TOO = ("source", "weights", "json")


def file_argument(text: str) -> Path:
    return Path(text).expanduser()


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("exact match").add_argument
    add(
        "--answers",
        type=file_argument,
        metavar="FILE",
        help="conversations in any format that training reads. Each row's last answer is the "
        "expected one",
    )
    add("--max-new-tokens", type=count_argument, metavar="N", help=NEW_TOKENS_HELP)
    add(
        "--ignore-case",
        action="store_true",
        help="count an answer that differs only in upper and lower case as a match",
    )
    add("--system", metavar="TEXT", help=SYSTEM_HELP)

    add = parser.add_argument_group("lm-eval").add_argument
    add(
        "--tasks",
        metavar="A,B",
        help="lm-eval's tasks, groups or tags, such as hellaswag,arc_easy. It needs the eval extra",
    )
    add(
        "--include-path",
        type=file_argument,
        metavar="DIR",
        help="a folder with the YAML files of your own tasks. They can run Python, so give only "
        "one that you trust",
    )
    is_index = number_argument(int, "a number from 0", lambda value: value >= 0)
    add(
        "--num-fewshot",
        type=is_index,
        metavar="N",
        help="how many solved examples come before each question (default: each task's own number)",
    )
    add(
        "--trust-remote-code",
        action="store_true",
        help="let a task download a metric's code, or run code that the model writes",
    )

    both = parser.add_argument_group("for --answers and --tasks")
    add = both.add_argument
    add(
        "--limit",
        type=count_argument,
        metavar="N",
        help="score only the first N rows of the file, or of each task",
    )
    add(
        "--batch-size",
        type=count_argument,
        metavar="N",
        help=f"how many prompts the model takes at once (default: {TASKS_BATCH_SIZE} for --tasks."
        f" For --answers, as many as fit into {TOKENS_IN_BATCH:,} tokens, up to {MOST_ANSWERS})",
    )
    add(
        "--output",
        type=file_argument,
        metavar="FILE",
        help="where to write each row's result, as JSONL (default for --answers: a file in the "
        "working directory)",
    )
    add(
        "--compare",
        action=argparse.BooleanOptionalAction,
        help="also score the base model (default: on with --answers, off with --tasks)",
    )
    add_model_flags(both)


def check_scoring_flags(
    parser: argparse.ArgumentParser, options: argparse.Namespace, overrides: list[str]
) -> None:
    """Refuses what would have no effect."""
    if options.answers is not None and options.tasks is not None:
        raise UserError("--tasks: give either this or --answers")
    for name, flag in given_flags(parser, options, but=FOR_THE_LOSS_TOO).items():
        needed = ["answers"] * (name not in TASKS_ONLY) + ["tasks"] * (name not in ANSWERS_ONLY)
        if all(getattr(options, each) is None for each in needed):
            raise UserError(f"{flag}: it needs --{' or --'.join(needed)}")
    if options.tasks is not None and overrides:
        raise UserError(f"{overrides[0]}: --tasks takes no keys. See eval --help")
    if options.answers is not None:
        check_answers_file(options.answers, overrides)


def given_flags(
    parser: argparse.ArgumentParser, options: argparse.Namespace, but: tuple[str, ...]
) -> dict[str, str]:
    """How each option that is not at its default is spelled."""
    spellings = {"is_chat": "chat" if options.is_chat else "plain"}
    return {
        name: "--" + spellings.get(name, name.replace("_", "-"))
        for name, value in vars(options).items()
        if name not in but and value != parser.get_default(name)
    }


def check_answers_file(path: Path, overrides: list[str]) -> None:
    for word in overrides:
        if not READING_KEY.fullmatch(word):
            raise UserError(
                f"{word}: --answers takes no keys but dataset.columns.NAME, dataset.format, "
                "dataset.encoding and dataset.quoted_cells. See --help"
            )
    if not path.is_file():
        raise UserError(
            f"--answers: {path} {'is not a file' if path.exists() else 'does not exist'}"
        )
