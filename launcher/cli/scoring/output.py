"""The file with each row's result."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.files.atomic import write_atomically


def check_output(path: Path) -> None:
    """Before the model runs, which may take hours."""
    if path.exists() and not path.is_file():
        raise UserError(f"--output: {path} is not a file")
    if path.exists() and not _holds_results(path):
        raise UserError(f"--output: it would replace {path}, which holds no results of eval")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"--output: {path} cannot be written, as its folder is missing or locked")


def _holds_results(path: Path) -> bool:
    """Those of --answers or of --tasks. An empty file has nothing to lose."""
    with suppress(OSError, ValueError, AttributeError), path.open("rb") as file:
        if not (line := file.readline()):
            return True
        keys = json.loads(line).keys()
        return bool(keys >= {"row", "exact_match", "cut_off"} or keys >= {"task", "doc_hash"})
    return False


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    try:
        write_atomically(path, "".join(lines).encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"--output: {path} cannot be written: {error.strerror}") from None
