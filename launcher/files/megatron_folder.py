"""Recognising a checkpoint of Megatron's own, and the command that imports it. No torch."""

import shlex
from pathlib import Path

from launcher.errors import UserError

TRACKER_NAME = "latest_checkpointed_iteration.txt"
METADATA_NAME = ".metadata"
RANK_FILE_NAME = "model_optim_rng.pt"
TRAIN_ON = "start a run with checkpoint.init_from={}"


def is_iteration(folder: Path) -> bool:
    """Whether it is one iteration's folder, in either format."""
    return any(folder.glob("*.distcp")) or any(folder.glob(f"mp_rank_*/{RANK_FILE_NAME}"))


def is_megatron_checkpoint(folder: Path) -> bool:
    try:
        return (
            (folder / TRACKER_NAME).is_file()
            or is_iteration(folder)
            or any(map(is_iteration, folder.glob("iter_*")))
        )
    except (OSError, ValueError):
        return False


def imported_folder(folder: str) -> str:
    """The name that we suggest for the result."""
    return f"{folder.rstrip('/')}-imported"


def import_command(folder: str) -> str:
    source, result = (
        "~/" + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)
        for path in (folder, imported_folder(folder))
    )
    return f"python -m launcher import {source} {result} tokenizer.path=TOKENIZER"


def refuse_megatron_checkpoint(
    folder: Path, use: str = "give {} in its place", key: str | None = None
) -> None:
    """`use` is what to do with the imported run, whose name stands for its {}."""
    if is_megatron_checkpoint(folder):
        result = shlex.quote(imported_folder(str(folder)))
        raise UserError(
            f"{f'{key}: ' if key else ''}{folder} is a checkpoint of Megatron's own. Import its "
            f"weights with `{import_command(str(folder))}`, and then {use.format(result)}"
        )
