"""MindSpeed-LLM's instruction and pairwise files: a .bin/.idx pair for each column of each side."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from launcher.data.batches.collate import IGNORED, Row, segment_ids
from launcher.data.batches.sample_rows import SampleRows
from launcher.data.chat.rendering import TEMPLATE_TEXT
from launcher.data.chat.units import UnitFinder
from launcher.data.request import DataRequest
from launcher.data.storage.cache import Facts
from launcher.data.storage.indexed import IndexedColumns, IndexedFile, column_prefix
from launcher.data.tokenizing.reading import Reading
from launcher.data.tokenizing.samples import Sample, write_samples
from launcher.data.tokenizing.tokenizer import Tokenizer
from launcher.errors import UserError

# Room for the end of the user's turn, the assistant's header and an empty thought.
HEADER_TOKENS = 16


class SampleFiles:
    """Samples that come tokenised. Sequence i of each file belongs to row i."""

    def __init__(self, prefix: str, request: DataRequest) -> None:
        self.request = request
        names = (*_column_names(request), *request.finetune.dataset_additional_keys)
        self.sides = [
            {name: IndexedFile(column_prefix(prefix, name, side)) for name in names}
            for side in request.sides
        ]
        self.columns = [file for side in self.sides for file in side.values()]
        self.token_files = [side["input_ids"] for side in self.sides]
        self.label_files = [side["labels"] for side in self.sides]

    def paths(self) -> list[Path]:
        return [path for file in self.columns for path in (file.data_path, file.index_path)]

    def convert(self, prefix: Path, name: str, tokenizer: Tokenizer) -> Facts:
        """Into our cache, where samples are cut and packed as any others are."""
        for file in self.columns:
            file.check_index()
        self._check_rows()
        largest = [file.largest_token() for file in self.token_files]
        # With ids beyond its vocabulary, this is not the tokenizer that wrote the files.
        units = UnitFinder(tokenizer) if max(largest) < tokenizer.vocab_size else None
        largest += [file.largest_token(ignored=IGNORED) for file in self.label_files]
        facts = write_samples(prefix, self._samples(units), Reading(name, [], self.request))
        if units is None and facts["counts"]["cut"]:
            facts["remarks"].append(
                "truncating its rows may split a character or a tool call, as the run's "
                "tokenizer lacks some of its ids. Set tokenizer.path to the tokenizer that wrote "
                "it."
            )
        return {**facts, "largest_tokens": largest}

    def _check_rows(self) -> None:
        """Refuses columns that do not belong together."""
        first = self.token_files[0]
        for side, tokens in zip(self.sides, self.token_files, strict=True):
            for name, file in side.items():
                if len(file) != len(first):
                    raise UserError(f"{file.index_path}: its rows differ from {first.index_path}.")
                is_by_token = name in _column_names(self.request)
                if is_by_token and not np.array_equal(file.lengths, tokens.lengths):
                    raise UserError(f"{file.index_path}: its rows differ from {tokens.index_path}.")

    def _samples(self, units: UnitFinder | None) -> Iterator[Sample]:
        first, keys = self.token_files[0], self.request.finetune.dataset_additional_keys
        for row, side in product(range(len(first)), self.sides):
            where = f"{first.data_path}, sequence {row}"
            ids, labels, pieces = side["input_ids"][row], side["labels"][row], [slice(None)]
            if "attention_mask" in side:
                # A row that was packed neatly is taken apart again. 0 marks padding.
                mask = side["attention_mask"][row]
                edges = np.flatnonzero(np.diff(mask, prepend=0, append=0)).tolist()
                pieces = [slice(start, end) for start, end in pairwise(edges) if mask[start]]
            for piece in pieces or [slice(0)]:
                additional = [self._value(side[key], row, piece, len(pieces)) for key in keys]
                sample = self._sample(where, ids[piece], labels[piece], units)
                yield replace(sample, additional=additional)

    def _sample(
        self, where: str, ids: np.ndarray, labels: np.ndarray, units: UnitFinder | None
    ) -> Sample:
        longest = np.inf if self.request.finetune.no_cut_token else self.request.seq_length
        tokens, targets = ids.astype(np.int32), labels.astype(np.int32)
        trained, continues = targets != IGNORED, None
        if units is not None and len(tokens) > longest:
            continues = units.continues(tokens, trained)
        return Sample(where, tokens, targets, self._turns(trained), [], continues)

    def _turns(self, trained: np.ndarray) -> np.ndarray:
        """The files do not mark role headers, so a prompt is one text with a header at its end."""
        turn = np.zeros(len(trained), int)
        header = min(HEADER_TOKENS, self.request.seq_length // 4)
        for answer_start in np.flatnonzero(trained[1:] & ~trained[:-1]) + 1:
            turn[max(0, answer_start - header) : answer_start] = TEMPLATE_TEXT
        return turn

    def _value(self, file: IndexedFile, row: int, piece: slice, pieces: int) -> np.ndarray:
        values = file[row]
        if values.dtype.kind != "f":
            if pieces > 1:
                raise UserError(
                    f"{file.data_path}: the text of a packed row cannot be split again."
                )
            return values
        if (
            len(values) not in (1, self.token_files[0].lengths[row])
            or not np.isfinite(values).all()
        ):
            raise UserError(
                f"{file.data_path}, sequence {row}: needs one finite number, or one for each token."
            )
        return values[piece] if len(values) > 1 else values


def _column_names(request: DataRequest) -> tuple[str, ...]:
    """Those with a value for each token. Pairs are never packed, and have no mask."""
    if request.kind == "pairs":
        return "input_ids", "labels"
    return "input_ids", "attention_mask", "labels"


def write_sample_files(prefix: Path, parts: list[SampleRows], request: DataRequest) -> None:
    with IndexedColumns(prefix) as writers:
        for rows in (part.row(0, index) for part in parts for index in range(len(part))):
            for side, row in zip(request.sides, rows, strict=True):
                writers.add(_stored_columns(row, request), side)


def _stored_columns(row: Row, request: DataRequest) -> dict[str, np.ndarray]:
    segments = segment_ids(row.segment_lengths)
    by_token = {
        "input_ids": row.input_ids,
        "attention_mask": segments if request.dataset.reset_attention_mask else segments > 0,
        "labels": np.concatenate([[IGNORED], row.labels[:-1]]),
    }
    columns = {name: by_token[name] for name in _column_names(request)}
    for name, values in row.additional.items():
        if values.dtype.kind != "f" and request.dataset.pack:
            raise UserError(
                f"finetune.dataset_additional_keys: {name} is text, which packed files "
                "cannot keep apart. Prepare without packing, and pack when you train."
            )
        is_one_number = values.dtype.kind == "f" and (values == values[0]).all()
        columns[name] = values[:1] if is_one_number else values
    return columns
