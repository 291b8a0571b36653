"""The file with each row's result."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.files.atomic import write_atomically


def check_output(path: Path) -> None:
    """Before the model runs, which may take hours."""
    if path.exists() and not path.is_file():
        raise UserError(f"--output: {path} is no file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UserError(f"--output: {path} cannot be written, as its folder is missing or locked")


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    try:
        write_atomically(path, "".join(lines).encode(errors="backslashreplace"))
    except OSError as error:
        raise UserError(f"--output: {path} cannot be written: {error.strerror}") from None
