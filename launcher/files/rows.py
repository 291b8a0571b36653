"""Rows that a Python program holds, written to files that any rank can read."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from launcher.errors import UserError, shorten
from launcher.files.atomic import checksum


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megatron-launcher")


def are_rows(value: Any) -> bool:
    """A list of dicts, a `datasets.Dataset`, or a `DatasetDict`."""
    is_listed = isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value)
    return is_listed or hasattr(value, "with_format")


def written(rows: Any, key: str, cache_dir: str | None) -> str:
    """Their file, or their splits' folder. The same rows get the same path, so a run can resume."""
    root = Path(cache_dir or user_cache()).expanduser().absolute() / "rows"
    splits = rows if isinstance(rows, Mapping) else {"rows": rows}
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            files = [
                _write(each, Path(scratch, f"{name}.jsonl"), key) for name, each in splits.items()
            ]
            content = json.dumps({file.name: checksum(file) for file in files})
            folder = root / xxhash.xxh3_128_hexdigest(content.encode())
            folder.mkdir(exist_ok=True)
            for file in files:
                file.replace(folder / file.name)
    except OSError as error:
        raise UserError(f"{key}: its rows cannot be written to {root}: {error.strerror}") from error
    return str(folder if isinstance(rows, Mapping) else folder / files[0].name)


def _write(rows: Iterable[Any], path: Path, key: str) -> Path:
    """As iterating gives them, so a Dataset's transform and its choice of columns hold."""
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(f"{key}: row {number} is no dict of columns, but {shorten(row)}")
            try:
                print(json.dumps(dict(row), default=_as_list), file=file)
            except (TypeError, ValueError) as error:
                raise UserError(f"{key}: row {number}: {error}. Drop that column") from None
    return path


def _as_list(value: Any) -> Any:
    """A tensor or a value of NumPy, as a Dataset gives them under those formats."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"Object of type {type(value).__name__} cannot be written as JSON")
    return value.tolist()
