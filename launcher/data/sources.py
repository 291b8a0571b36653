"""Each entry of `dataset.path` as tokens on disk, from the cache where it can be."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.data import demo
from launcher.data.folders.remote import local_indexed_entry
from launcher.data.folders.selection import select_files
from launcher.data.kinds import OtherKindError, advising_on_blends
from launcher.data.readers import for_rows, holds_json, may_be_plain_text
from launcher.data.readers.opening import container_by_name
from launcher.data.request import DataRequest
from launcher.data.source import Source
from launcher.data.storage.cache import Cache, CacheEntry, Facts, digest
from launcher.data.storage.cache_keys import cutting_options, later_options, reading_options
from launcher.data.storage.indexed import (
    TEXT_SUFFIX,
    IndexedFile,
    bare_prefix,
    column_prefix,
    indexed_prefixes,
)
from launcher.data.storage.prepared_vocabulary import refuse_other_tokenizer
from launcher.data.storage.sample_files import SampleFiles
from launcher.data.tokenizing.documents import write_documents
from launcher.data.tokenizing.notes import LABELS_VERSION
from launcher.data.tokenizing.pairs import Pairs
from launcher.data.tokenizing.reading import Reading
from launcher.data.tokenizing.samples import Conversations
from launcher.data.tokenizing.tokenizer import Tokenizer
from launcher.errors import UserError
from launcher.options.dataset import PARTS, DatasetOptions

STEM = "data"
RENDERERS = {"conversations": Conversations, "pairs": Pairs}
HELD_AS = {"text": "plain text", "conversations": "conversations", "pairs": "preference pairs"}


def open_sources(
    request: DataRequest,
    tokenizer: Tokenizer,
    build: bool = True,
    warn: bool = True,
    parts: Sequence[str] = PARTS,
) -> list[Source]:
    """Those to train on come first. Without `build`, nothing is tokenised or fetched."""
    options = request.dataset
    cache = Cache(options.cache_dir, may_build=build)
    if options.name == "demo":
        return [_open_files("demo", [], request, tokenizer, cache)]
    with advising_on_blends(request):
        if options.name == "files":
            return list(_open_selected(parts, request, tokenizer, cache, warn=build and warn))
        open_one = _open_indexed_samples if request.conversations else _open_indexed_text
        return [
            replace(open_one(name, entry, request, cache, tokenizer), part=part)
            for part, entries in (("train", options.paths), ("validation", options.val_paths))
            if part in parts
            for name, entry in zip(source_names(entries), entries, strict=True)
        ]


def _open_selected(
    parts: Sequence[str], request: DataRequest, tokenizer: Tokenizer, cache: Cache, warn: bool
) -> Iterator[Source]:
    own, given = select_files(request.dataset, cache.may_build, request.trains)
    for selection in own + given if warn else ():
        selection.say()
    every_file = (name for each in own + given for part in each.parts.values() for name in part)
    has_plain_text = any(may_be_plain_text(Path(name)) for name in every_file)
    groups = (("train", own), ("validation", given), ("validation", own), ("test", own))
    for part, selections in groups:
        names = source_names(tuple(selection.listing.entry for selection in selections))
        for name, selection in zip(names, selections, strict=True):
            if part not in parts or not (files := selection.files(part)):
                continue
            is_beside_training = part != "train" and "train" in selection.parts
            title = f"{name} ({part})" if is_beside_training else name
            own_request = request
            if has_plain_text and not any(map(may_be_plain_text, files)):
                own_request = replace(request, dataset=for_rows(request.dataset))
            try:
                source = _open_files(title, files, own_request, tokenizer, cache)
            except UserError as error:
                # Many test splits come without their answers.
                advice = f"To do without the {part} files, add 'dataset.parts.{part}=[]'"
                if is_beside_training and isinstance(error, OtherKindError):
                    raise UserError(f"{error.problem}. {advice}") from None
                if is_beside_training and type(error) is UserError and cache.may_build:
                    raise UserError(f"{error} {advice}") from None
                raise
            own_parts = tuple(held for held in PARTS[1:] if selection.parts.get(held))
            yield replace(source, part=part, entry=name, own_parts=own_parts)


def source_names(entries: tuple[str, ...]) -> list[str]:
    """The last part of each path, or the whole paths where that would not tell them apart."""
    for names in ([Path(entry).name or entry for entry in entries], list(entries)):
        if len(set(names)) == len(names):
            return names
    return [f"{entry}#{number}" for number, entry in enumerate(entries, start=1)]


def _open_files(
    name: str, files: list[Path], request: DataRequest, tokenizer: Tokenizer, cache: Cache
) -> Source:
    options = request.dataset
    digests = [cache.file_digest(path) for path in files]
    content = list(zip(map(container_by_name, files), digests, strict=True))
    key: list[Any] = [
        content or [record.value for record in demo.records(request.kind)],
        tokenizer.fingerprint,
        reading_options(request),
    ]
    if request.conversations:
        key += [tokenizer.chat_templates, options.enable_thinking, options.tools_as_text]
        key += [*cutting_options(request), request.finetune.additional_key_types]
    is_plain = all(container == "text" for container, _ in content) and not request.conversations
    if is_plain and _is_read_as_ever(files, options, tokenizer):
        # So that a large corpus is not tokenised again.
        options = options.model_copy(update={"reader_version": 1})
    key += later_options(replace(request, dataset=options))
    if request.conversations:
        key.append({"labels_version": LABELS_VERSION})
    elif not is_plain:
        # Entries without this lack the names of the fields that are not used.
        key.append("unused_fields")

    def write(folder: Path) -> Facts:
        reading = Reading(name, files, request)
        if request.conversations:
            facts = RENDERERS[request.kind](reading, tokenizer).write(folder / STEM)
        else:
            facts = write_documents(folder / STEM, reading, tokenizer)
        for path, before in zip(files, digests, strict=True):
            if cache.file_digest(path) != before:
                raise UserError(
                    f"{path}: changed while it was read. Run again once it is fully written."
                )
        return {**facts, "files": list(map(str, files))}

    entry = cache.entry(request.kind, key, write)
    # The cache may have been built from the same content under other names.
    examples = entry.facts["examples"]
    for event, where in examples.items():
        for then, now in zip(entry.facts["files"], files, strict=True):
            if where.startswith(f"{then}, "):
                examples[event] = f"{now}{where.removeprefix(then)}"
    source = _from_entry(name, entry, request)
    if tokenizer.vocab_size > request.vocab_size:
        origin = files[0] if files else name
        for file in (source.tokens, *source.additional.values()):
            if file.dtype.kind != "f":
                _check_vocabulary(origin, file.largest_token(), request, tokenizer.vocab_size)
    return source


def _is_read_as_ever(files: list[Path], options: DatasetOptions, tokenizer: Tokenizer) -> bool:
    """Whether every `dataset.reader_version` gives the same tokens for these text files."""
    if options.encoding or options.columns or tokenizer.added_ids:
        return False
    return not any(holds_json(path) for path in files)


def _from_entry(name: str, entry: CacheEntry, request: DataRequest) -> Source:
    prefix = entry.folder / STEM
    fingerprint = digest(entry.checksums)
    if not request.conversations:
        text = IndexedFile(f"{prefix}{TEXT_SUFFIX}")
        return Source(name, text, fingerprint, entry.facts, checksums=entry.checksums)
    tokens, labels = (IndexedFile(column_prefix(prefix, key)) for key in ("input_ids", "labels"))
    additional = {
        key: IndexedFile(column_prefix(prefix, str(number)))
        for number, key in enumerate(request.finetune.dataset_additional_keys)
    }
    source = Source(name, tokens, fingerprint, entry.facts, labels, additional)
    return replace(source, checksums=entry.checksums, samples_in_row=len(request.sides))


def _check_vocabulary(
    file: Path | str, largest: int, request: DataRequest, tokenizer_size: int = 0
) -> None:
    if largest >= request.vocab_size:
        raise UserError(
            f"{file}: has the token id {largest}, but model.vocab_size is {request.vocab_size}. "
            "Set tokenizer.path to the tokenizer of this data and model, or raise model.vocab_size "
            f"for added tokens: model.vocab_size={max(largest + 1, tokenizer_size)}."
        )


def _indexed_prefix(entry: str, request: DataRequest, may_fetch: bool) -> str:
    held = indexed_prefixes(local_indexed_entry(entry, request.dataset.cache_dir, may_fetch))
    if request.kind in held:
        return held[request.kind]
    if kind := next(iter(held), None):
        problem = f"dataset.path: {entry} holds {HELD_AS[kind]}"
        raise OtherKindError(problem, f"Use {request.override_for(kind)}")
    of_samples = column_prefix(bare_prefix(entry), "input_ids", request.sides[0])
    expected = of_samples if request.conversations else entry
    hint = " For raw files use dataset=files." if os.path.exists(entry) else ""
    raise UserError(f"dataset.path: found no {expected}.bin and .idx.{hint}")


def _open_indexed_text(
    name: str, entry: str, request: DataRequest, cache: Cache, tokenizer: Tokenizer
) -> Source:
    tokens = IndexedFile(_indexed_prefix(entry, request, cache.may_build))
    if len(tokens.values) < 2:
        raise UserError(f"{tokens.data_path}: there is no text in it.")

    def check(folder: Path) -> Facts:
        tokens.check_index()
        return {"largest_token": tokens.largest_token()}

    content = [cache.file_digest(path) for path in (tokens.data_path, tokens.index_path)]
    facts = cache.entry("checked", content, check).facts
    _check_vocabulary(tokens.data_path, facts["largest_token"], request)
    if request.dataset.is_read_as_now:
        refuse_other_tokenizer(tokens, tokenizer, facts["largest_token"])
    checksums = {tokens.data_path.name: content[0], tokens.index_path.name: content[1]}
    return Source(name, tokens, digest(content), facts, checksums=checksums)


def indexed_files(entry: str, request: DataRequest, may_fetch: bool = True) -> list[Path]:
    """Each .bin and .idx that is read of an entry."""
    prefix = _indexed_prefix(entry, request, may_fetch)
    if request.conversations:
        return SampleFiles(prefix, request).paths()
    return [Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx")]


def _open_indexed_samples(
    name: str, entry: str, request: DataRequest, cache: Cache, tokenizer: Tokenizer
) -> Source:
    files = SampleFiles(_indexed_prefix(entry, request, cache.may_build), request)
    key = [[cache.file_digest(path) for path in files.paths()], *cutting_options(request)]
    key += later_options(request)
    # They show where a cut would split a character or a call.
    key += [tokenizer.fingerprint, tokenizer.chat_templates, {"labels_version": LABELS_VERSION}]
    cached = cache.entry(
        "samples", key, lambda folder: files.convert(folder / STEM, name, tokenizer)
    )
    largest = cached.facts["largest_tokens"]
    for file, own_largest in zip(files.token_files + files.label_files, largest, strict=True):
        _check_vocabulary(file.data_path, own_largest, request)
    if request.dataset.is_read_as_now:
        refuse_other_tokenizer(files.token_files[0], tokenizer, largest[0])
    return _from_entry(name, cached, request)
