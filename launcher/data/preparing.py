"""Writes a dataset's tokens under a prefix of the user's choice."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.data.batches.sample_rows import SampleRows
from launcher.data.folders.selection import counted, select_files
from launcher.data.kinds import advising_on_blends
from launcher.data.request import DataRequest
from launcher.data.source import Source
from launcher.data.sources import open_sources, source_names
from launcher.data.storage.indexed import TEXT_SUFFIX, IndexedFile, column_prefix
from launcher.data.storage.prepared_vocabulary import note_vocabulary
from launcher.data.storage.sample_files import write_sample_files
from launcher.data.tokenizing.documents import write_documents
from launcher.data.tokenizing.reading import Reading
from launcher.data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from launcher.errors import UserError
from launcher.files.atomic import flush_to_disk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    # What `dataset.path` takes under dataset=indexed.
    path: str
    files: list[Path]
    sequences: int
    tokens: int


def prepare(out_prefix: str, request: DataRequest) -> Prepared:
    """All that there is to train on goes into one set of files, unsplit and unshuffled."""
    options = request.dataset
    if options.name == "indexed":
        raise UserError("dataset=indexed is tokenised already. prepare takes dataset=files.")
    for key in ("weights", "val_path"):
        if getattr(options, key):
            raise UserError(
                f"dataset.{key}: prepare writes one set of files. Prepare each path by itself, "
                f"and give dataset.{key} when you train."
            )
    if options.max_rows and len(options.paths) > 1 and not request.conversations:
        raise UserError(
            "dataset.max_rows: prepare joins all paths into one source, so it cannot limit each. "
            "Give one dataset.path."
        )
    prefix = Path(out_prefix).expanduser()
    if not prefix.name or out_prefix.endswith(os.sep):
        raise UserError(f"OUT_PREFIX must end in a name, such as {prefix / 'corpus'}.")
    tokenizer = load_tokenizer(request.tokenizer, options.cache_dir)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=prefix.parent) as folder:
            write = _write_conversations if request.conversations else _write_text
            tokens = write(Path(folder, prefix.name), request, tokenizer)
            note_vocabulary(tokens[0], tokenizer, request.tokenizer.path)
            files = _move_into_place(Path(folder), prefix.parent)
    except OSError as error:
        raise UserError(f"Cannot write {prefix}: {error.strerror or error}.") from None
    _warn_of_held_out(request)
    path = str(prefix) if request.conversations else f"{prefix}{TEXT_SUFFIX}"
    return Prepared(path, files, sum(map(len, tokens)), sum(len(each.values) for each in tokens))


def _warn_of_held_out(request: DataRequest) -> None:
    for selection in select_files(request.dataset, may_fetch=False)[0]:
        for part, names in selection.parts.items():
            if part != "train" and names:
                split = next(
                    split for split, files in selection.splits.items() if names[0] in files
                )
                logger.warning(
                    "%s: its %s part, %s, is not written. To prepare it under another prefix, "
                    "add dataset.parts.train=%s",
                    *(selection.listing.entry, part, counted(names), split),
                )


def _write_text(prefix: Path, request: DataRequest, tokenizer: Tokenizer) -> list[IndexedFile]:
    # Not through the cache, which would hold a second copy of a corpus.
    entries = request.dataset.paths
    selections = select_files(request.dataset)[0]
    for selection in selections:
        selection.say()
    files = [file for selection in selections for file in selection.files("train")]
    name = ", ".join(source_names(entries)) or "demo"
    with advising_on_blends(request):
        facts = write_documents(prefix, Reading(name, files, request), tokenizer)
    tokens = IndexedFile(f"{prefix}{TEXT_SUFFIX}")
    Source(name, tokens, "", facts).warn()
    return [tokens]


def _write_conversations(
    prefix: Path, request: DataRequest, tokenizer: Tokenizer
) -> list[IndexedFile]:
    sources = open_sources(request, tokenizer, parts=["train"])
    for source in sources:
        source.warn()
    parts = [SampleRows(source, np.arange(source.row_count), request) for source in sources]
    write_sample_files(prefix, parts, request)
    return [IndexedFile(column_prefix(prefix, "input_ids", side)) for side in request.sides]


def _move_into_place(folder: Path, destination: Path) -> list[Path]:
    """The indices go first and come back last, so a crash never leaves old and new files paired."""
    written = sorted(folder.iterdir(), key=lambda path: path.suffix)
    for path in written:
        flush_to_disk(path)
    for path in written:
        if path.suffix == ".idx":
            (destination / path.name).unlink(missing_ok=True)
    return sorted([path.replace(destination / path.name) for path in written])
