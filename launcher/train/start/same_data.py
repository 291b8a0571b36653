"""Whether a run still has the data that it had. Content decides, wherever it lies. No torch."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.run_folder import read_summary
from launcher.errors import UserError
from launcher.options.dataset import PARTS
from launcher.options.traits import CHANGES_TOKENS
from launcher.options.values import Values, differences, is_under
from launcher.schema import Config, keys_with
from launcher.store.manifest import checkpoint_folders, resumed_manifest
from launcher.train.start.inputs import data_request

if TYPE_CHECKING:
    from launcher.data.request import DataRequest

Digests = Mapping[str, str]
# Each input by the key that says where it is, which also consents to other content there.
KEY_OF_INPUT = {
    **dict.fromkeys(PARTS, "dataset.path"),
    "val_path": "dataset.val_path",
    "tokenizer": "tokenizer.path",
    "chat_template": "tokenizer.chat_template",
}
# A new value for one of these picks other content by itself.
_PICKS_FILES = ("dataset.name", "dataset.subset", "finetune.is_instruction_dataset")
PICKED_BY = {
    "train": (*_PICKS_FILES, "dataset.parts.train"),
    "validation": (*_PICKS_FILES, "dataset.parts", "dataset.val_path"),
    "test": (*_PICKS_FILES, "dataset.parts"),
    "val_path": (*_PICKS_FILES, "dataset.parts"),
    "tokenizer": (),
    "chat_template": ("finetune.is_instruction_dataset",),
}

log = logging.getLogger(__name__)


def input_digests(request: "DataRequest", may_fetch: bool = True) -> dict[str, str]:
    """Of the files as they are, so no option of reading or cutting changes them."""
    from launcher.data import demo
    from launcher.data.storage.cache import Cache, digest
    from launcher.data.tokenizing.tokenizer import load_tokenizer

    cache = Cache(request.dataset.cache_dir)
    content: dict[str, object] = {
        name: [cache.file_digest(path) for path in paths]
        for name, paths in _files(request, may_fetch).items()
    }
    if request.dataset.name == "demo" and not request.conversations:
        # The text is Python's own, and each release of Python has another.
        content["train"] = [record.value for record in demo.records("text")]
    tokenizer = load_tokenizer(request.tokenizer, request.dataset.cache_dir)
    content["tokenizer"] = tokenizer.fingerprint
    content["chat_template"] = tokenizer.chat_templates if request.conversations else None
    return {name: digest(value) for name, value in content.items()}


def _files(request: "DataRequest", may_fetch: bool) -> dict[str, list[Path]]:
    from launcher.data.folders.selection import select_files
    from launcher.data.sources import indexed_files

    options = request.dataset
    files: dict[str, list[Path]] = {name: [] for name in (*PARTS, "val_path")}
    if options.name == "indexed":
        for name, entries in (("train", options.paths), ("val_path", options.val_paths)):
            files[name] = [
                path for entry in entries for path in indexed_files(entry, request, may_fetch)
            ]
        return files
    own, given = select_files(options, may_fetch=may_fetch, trains=request.trains)
    files |= {part: [path for each in own for path in each.files(part)] for part in PARTS}
    return files | {"val_path": [path for each in given for path in each.files("validation")]}


def changed_inputs(recorded: Digests, now: Digests) -> list[str]:
    return [name for name in now if recorded.get(name) != now[name]]


def keys_with_other_content(config: Config, record: Mapping[str, Any]) -> list[str]:
    """`record` is a run's progress or summary. Raises UserError if the data is not here.

    It tokenises only if the files differ, or if the record knows nothing but the tokens.
    """
    from launcher.data.batches.loader import Data, open_corpus

    request, digests = data_request(config, workers=0), record.get("data_digests") or {}
    changed = changed_inputs(digests, input_digests(request, may_fetch=False))
    with suppress(UserError):
        corpus = changed and open_corpus(request, warn=False)
        if not corpus or Data(request, *corpus).fingerprint == record["data_fingerprint"]:
            return []
    return _keys_of(config, changed if digests else ["train"])


def refuse_other_data(config: Config, run_dir: Path, advice: str) -> None:
    """A run's results stand only for the data that it had."""
    record = read_summary(run_dir)
    if "data_fingerprint" not in record and checkpoint_folders(run_dir):
        record = resumed_manifest(run_dir).progress
    try:
        keys = keys_with_other_content(config, record) if record.get("data_fingerprint") else []
    except UserError as error:
        log.warning("The data of %s cannot be checked for changes. %s", run_dir, error)
        return
    if keys:
        raise UserError(f"{what_changed(config, keys, f'{run_dir} was trained')}. {advice}")


def keys_lacking_consent(
    config: Config, saved: Values, recorded: Digests, now: Digests, allowed: Collection[str]
) -> list[str]:
    """The keys that `allowed` must also name, for a run whose tokens have changed."""
    changes = differences(saved, config.model_dump(mode="json"))
    if not recorded:
        # With no record of its files, any change of the tokens may be one of those.
        return [] if is_under("dataset.path", allowed) else ["dataset.path"]
    if changed := changed_inputs(recorded, now):
        unpicked = (
            name for name in changed if not any(is_under(key, PICKED_BY[name]) for key in changes)
        )
        return _keys_of(
            config, (name for name in unpicked if not _is_allowed(config, name, allowed))
        )
    shaping = {*keys_with(CHANGES_TOKENS), "finetune.name"} - set(KEY_OF_INPUT.values())
    is_explained = any(is_under(key, shaping) for key in changes)
    return [] if is_explained or is_under("dataset.path", allowed) else ["dataset.path"]


def _is_allowed(config: Config, name: str, allowed: Collection[str]) -> bool:
    return any(is_under(key, allowed) for key in (KEY_OF_INPUT[name], *_keys_of(config, [name])))


def _keys_of(config: Config, inputs: Iterable[str]) -> list[str]:
    keys = KEY_OF_INPUT
    if config.tokenizer.chat_template is None and config.tokenizer.path is not None:
        keys = keys | {"chat_template": "tokenizer.path"}  # which brings the template
    return list(dict.fromkeys(keys[name] for name in inputs))


def what_changed(config: Config, keys: list[str], since: str) -> str:
    """The start of a refusal."""
    if config.dataset.name == "demo" and keys == ["dataset.path"]:
        return (
            f"dataset: the demo's data has changed since {since}. Its text is that of Python's "
            "help, so each release of Python has its own"
        )
    return f"{', '.join(keys)}: the content has changed since {since}"


def moved_inputs(config: Config, keys: Collection[str], progress: Mapping[str, Any]) -> list[str]:
    """Those of the changed `keys` that only name another place for the same content."""
    places = [key for key in keys if key in KEY_OF_INPUT.values()]
    try:
        if not places or not progress.get("data_fingerprint"):
            return []
        if not (digests := progress.get("data_digests")):
            return [] if keys_with_other_content(config, progress) else places
        other = _keys_of(config, changed_inputs(digests, input_digests(data_request(config))))
    except UserError:
        return []
    if "tokenizer.path" in other:
        other.append("tokenizer.chat_template")  # which may have given way to the tokenizer's
    return [key for key in places if key not in other]
