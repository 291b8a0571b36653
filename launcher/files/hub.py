"""Finds a Hugging Face model's files, in a folder or in the hub's cache. No torch."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import constants

from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.files.hub_download import DownloadError, download, repository_folder

RECEIPT_VERSION = 1
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
TOKENIZER_FILES = [
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
# What transformers reads beside a tokenizer's vocabulary, if the model has it.
TOKENIZER_SETTINGS = [
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
]
# One command asks for a shape, a tokenizer and weights. It waits for a silent hub only once.
REMEMBER_SILENCE_SECONDS = 30

# For each endpoint that fell silent: when, and what was said of it.
silences: dict[str, tuple[float, str]] = {}
log = logging.getLogger(__name__)


def model_folder(
    path_or_id: str | Path,
    key: str,
    patterns: list[str],
    suffices: Callable[[Path], bool] = lambda snapshot: False,
) -> Path:
    """A local folder as it is, else the hub's snapshot with the files that match `patterns`.

    A pattern may match nothing. Once a model is in the cache, its other files are taken from the
    same revision, so that shape, tokenizer and weights belong together and a resume sees no change.
    `suffices` says whether a cached snapshot will do, though it may lack some of the files.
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
    if snapshot and (
        constants.HF_HUB_OFFLINE or _has_files(snapshot, patterns) or suffices(snapshot)
    ):
        return snapshot
    return _download(name, key, patterns, revision=snapshot.name if snapshot else None)


def tokenizer_folder(path_or_id: str | Path, key: str) -> Path:
    """The folder with a tokenizer's vocabulary, settings and chat templates."""
    return model_folder(path_or_id, key, TOKENIZER_FILES, _has_tokenizer)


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
    repository = repository_folder(hub_id)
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


def files_on_hub(snapshot: Path, patterns: list[str]) -> list[str] | None:
    """The revision's matching files, if we or the client have noted them."""
    clients_list = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    for note in (_receipt(snapshot, ["*"]), _receipt(snapshot, patterns), clients_list):
        with suppress(OSError, ValueError, KeyError, TypeError):
            files = json.loads(note.read_bytes())["files"]
            return [name for name in files if any(fnmatch(name, glob) for glob in patterns)]
    return None


def _is_absent(snapshot: Path, name: str) -> bool:
    """Whether the client has asked the hub for this file, and was told that there is none."""
    return (snapshot.parent.parent / ".no_exist" / snapshot.name / name).exists()


def _has_files(snapshot: Path, patterns: list[str]) -> bool:
    listed = files_on_hub(snapshot, patterns)
    names = patterns if listed is None else listed
    return all((snapshot / name).exists() or _is_absent(snapshot, name) for name in names)


def _has_tokenizer(snapshot: Path) -> bool:
    """transformers fetches only the vocabulary that it reads, and older clients keep no list."""

    def has(*patterns: str) -> bool:
        return any(path.exists() for pattern in patterns for path in snapshot.glob(pattern))

    has_older_vocabulary = has("*.model") or (has("vocab.json") and has("merges.txt"))
    if not has("tokenizer.json") and not (
        _is_absent(snapshot, "tokenizer.json") and has_older_vocabulary
    ):
        return False
    if files_on_hub(snapshot, TOKENIZER_SETTINGS) is not None:
        return _has_files(snapshot, TOKENIZER_SETTINGS)
    is_whole_model = has(".gitattributes", "*.safetensors")
    has_settings = has("tokenizer_config.json") or _is_absent(snapshot, "tokenizer_config.json")
    return has_settings and (is_whole_model or _has_files(snapshot, ["chat_template.jinja"]))


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


@contextmanager
def contacting() -> Iterator[None]:
    """Fails at once where the hub may not be asked, or has just been silent."""
    if is_offline():
        raise DownloadError("other", "HF_HUB_OFFLINE is set")
    silent_at, reason = silences.get(constants.ENDPOINT, (0.0, ""))
    if time.time() - silent_at < REMEMBER_SILENCE_SECONDS:
        raise DownloadError("other", reason)
    try:
        yield
    except DownloadError as error:
        if error.kind == "silent":
            silences[constants.ENDPOINT] = (time.time(), str(error))
        raise


def note_files(snapshot: Path, names: list[str]) -> None:
    """Keep the list of all that the hub has for a revision."""
    with suppress(OSError):
        receipt = _receipt(snapshot, ["*"])
        receipt.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(receipt, json.dumps({"format_version": RECEIPT_VERSION, "files": names}))


def _download(hub_id: str, key: str, patterns: list[str], revision: str | None) -> Path:
    try:
        with contacting():
            more = ", ..." if len(patterns) > 3 else ""
            log.info("Fetching %s%s from %s.", ", ".join(patterns[:3]), more, hub_id)
            fetched = download(hub_id, patterns, revision)
    except DownloadError as error:
        raise UserError(f"{key}: {hub_id} {_explained(error)}") from None
    snapshot = repository_folder(hub_id) / "snapshots" / fetched.snapshot.name
    note_files(snapshot, fetched.listing)
    return snapshot


def _explained(error: DownloadError) -> str:
    if error.kind == "gated":
        return "is gated. Accept its terms on the hub, then run `hf auth login`"
    if error.kind == "unknown":
        return "is neither a folder nor a model that you can see on the hub"
    return (
        f"is not a folder, and could not be fetched from the hub: {str(error).rstrip('.')}. "
        "Try again, or fill the cache with `hf download` on a machine that reaches the hub"
    )
