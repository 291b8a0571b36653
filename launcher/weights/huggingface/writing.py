"""Writes a Hugging Face folder: weights in shards, and all of it or nothing."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from launcher.errors import TrainingError, UserError
from launcher.files.atomic import flush_to_disk
from launcher.weights.huggingface.entries import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    INDEX_FILE,
    SINGLE_FILE,
)

# Without one of these no loader takes a folder for a model.
CONFIG_FILES = ("config.json", ADAPTER_CONFIG)
# What an earlier model may have left, and a loader would mix with the new one.
MODEL_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|generation_config\.json|chat_template\.json|additional_chat_templates"
    rf"|(video_)?(pre)?processor_config\.json|{ADAPTER_BASE}"
)
REPLACED_TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "config.json",
]
PARTIAL = re.compile(r"\..*\.\d+\.partial")


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    save_file(tensors, path, metadata={"format": "pt", **metadata})
    # safetensors makes a file that only its owner can read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Holds one shard in memory at a time. A tensor larger than a shard gets its own."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def write_pending() -> None:
        write_tensors(folder / f"shard-{len(shards)}", pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > shard_bytes:
            write_pending()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_pending()

    if len(shards) == 1:
        (folder / "shard-0").rename(folder / SINGLE_FILE)
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file_name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"shard-{index}").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index_document = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / INDEX_FILE, index_document)


def check_destination(folder: Path, overwrite: bool) -> None:
    try:
        if folder.is_dir():
            in_use = any(not PARTIAL.fullmatch(path.name) for path in folder.iterdir())
            if in_use and not overwrite:
                raise UserError(f"{folder} is not empty. Choose another, or add --overwrite")
        elif os.path.lexists(folder):
            raise UserError(f"{folder} exists and is not a folder")
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from error


@contextmanager
def new_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to write into. Its files appear in `folder` only when all are on disk."""
    check_destination(folder, overwrite)
    # An existing folder may be a mount point or the working directory, so it stays in place.
    existed = folder.is_dir()
    staging = (folder if existed else folder.parent) / f".export.{os.getpid()}.partial"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UserError(f"{folder} can't be written: {error.strerror}") from error
    try:
        yield staging
        for path in (*staging.rglob("*"), staging):
            flush_to_disk(path)
        if existed:
            check_destination(folder, overwrite)
            _replace_model_files(staging, folder)
        else:
            staging.rename(folder)
        flush_to_disk(folder if existed else folder.parent)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"{folder} could not be written: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_model_files(staging: Path, folder: Path) -> None:
    """The config goes first and comes last, so that a mix of two models never loads."""
    for name in CONFIG_FILES:
        (folder / name).unlink(missing_ok=True)
    for path in folder.iterdir():
        if MODEL_FILE.fullmatch(path.name) or path.name in REPLACED_TOKENIZER_FILES:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name in CONFIG_FILES):
        path.replace(folder / path.name)
