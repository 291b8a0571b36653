"""Finds a Hugging Face model's files, in a folder or in the hub's cache. No torch."""

import json
import logging
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import constants

from launcher.errors import UserError
from launcher.store.files import write_atomically

RECEIPT_VERSION = 1
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)

log = logging.getLogger(__name__)


def model_folder(path_or_id: str | Path, key: str, patterns: list[str]) -> Path:
    """A local folder as it is, else the hub's snapshot with the files that match `patterns`.

    A pattern may match nothing. Once a model is in the cache, its other files are taken from the
    same revision, so that shape, tokenizer and weights belong together and a resume sees no change.
    """
    name, path = str(path_or_id), Path(path_or_id)
    try:
        if path.is_dir():
            return path
        if path.exists():
            raise UserError(f"{key}: {name} is a file. Give the folder that holds it")
    except OSError as error:
        raise UserError(f"{key}: {name}: {error.strerror}") from error
    if not HUB_ID.fullmatch(name):
        raise UserError(f"{key}: {name}: no such folder")
    snapshot = _cached_snapshot(name)
    if snapshot and _has_files(snapshot, patterns):
        return snapshot
    snapshot = _download(name, key, patterns, revision=snapshot.name if snapshot else None)
    _write_receipt(name, snapshot, patterns)
    return snapshot


def read_json(path: Path, key: str) -> dict[str, Any]:
    """The JSON object in one of a model's files."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise UserError(f"{key}: {path.parent} has no {path.name}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{key}: {path} can't be read as JSON: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{key}: {path} does not hold a JSON object")
    return document


def _cached_snapshot(hub_id: str) -> Path | None:
    # The cache's layout is documented. Reading it here saves the client's import, 0.4 s.
    repository = Path(constants.HF_HUB_CACHE) / f"models--{hub_id.replace('/', '--')}"
    try:
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return snapshot if snapshot.is_dir() else None


def _receipt(snapshot: Path, patterns: list[str]) -> Path:
    """Lists the hub's matching files: the snapshot alone can't tell absent from not fetched."""
    request = json.dumps([RECEIPT_VERSION, str(snapshot), sorted(patterns)])
    name = xxhash.xxh3_128_hexdigest(request.encode())
    return Path(constants.HF_ASSETS_CACHE) / "megatron-launcher" / f"{name}.json"


def _write_receipt(hub_id: str, snapshot: Path, patterns: list[str]) -> None:
    from huggingface_hub import list_repo_files

    # Offline, the client may hand back a part of a snapshot, so only the hub's own list counts.
    with suppress(Exception):
        listed = list_repo_files(hub_id, revision=snapshot.name)
        files = [name for name in listed if any(fnmatch(name, pattern) for pattern in patterns)]
        receipt = _receipt(snapshot, patterns)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(receipt, json.dumps({"format_version": RECEIPT_VERSION, "files": files}))


def _has_files(snapshot: Path, patterns: list[str]) -> bool:
    try:
        files = json.loads(_receipt(snapshot, patterns).read_bytes())["files"]
    except (OSError, ValueError, KeyError, TypeError):
        files = patterns
    return all((snapshot / name).exists() for name in files)


def _download(hub_id: str, key: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    log.info("Fetching %s from %s.", ", ".join(patterns[:3]), hub_id)
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{key}: {hub_id} is gated. Accept its terms on the hub, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{key}: {hub_id} is neither a folder nor a model that you can see on the hub"
        ) from error
    except Exception as error:  # the HTTP library's errors share no base class with the client's
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{key}: {hub_id} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error
