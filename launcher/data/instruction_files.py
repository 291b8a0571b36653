"""MindSpeed-LLM's instruction files: a .bin/.idx pair for each column, sequence i being row i."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from launcher.data.cache import Facts
from launcher.data.chat.rendering import TEMPLATE_TEXT
from launcher.data.chat.units import UnitFinder
from launcher.data.collate import IGNORED, segment_ids
from launcher.data.indexed import IndexedFile, IndexedWriter, column_prefix
from launcher.data.reading import Reading
from launcher.data.request import DataRequest
from launcher.data.sample_rows import SampleRows
from launcher.data.samples import Sample, write_samples
from launcher.data.tokenizer import Tokenizer
from launcher.errors import UserError

# Room for the end of the user's turn, the assistant's header and an empty thought.
HEADER_TOKENS = 16


class IndexedSamples(ABC):
    """Samples that come tokenised, in several columns."""

    request: DataRequest
    columns: list[IndexedFile]
    token_files: list[IndexedFile]
    label_files: list[IndexedFile]

    @abstractmethod
    def check_rows(self) -> None:
        """Refuses columns that do not belong together."""

    @abstractmethod
    def write(self, prefix: Path, units: UnitFinder | None, reading: Reading) -> Facts: ...

    def paths(self) -> list[Path]:
        return [path for file in self.columns for path in (file.data_path, file.index_path)]

    def token_paths(self) -> list[Path]:
        return [file.data_path for file in self.token_files + self.label_files]

    def convert(self, prefix: Path, name: str, tokenizer: Tokenizer) -> Facts:
        """Into our cache, where samples are cut and packed as any others are."""
        for file in self.columns:
            file.check_index()
        self.check_rows()
        largest = [file.largest_token() for file in self.token_files]
        # With ids beyond its vocabulary, this is not the tokenizer that wrote the files.
        units = UnitFinder(tokenizer) if max(largest) < tokenizer.vocab_size else None
        largest += [file.largest_token(ignored=IGNORED) for file in self.label_files]
        facts = self.write(prefix, units, Reading(name, [], self.request))
        if units is None and facts["counts"]["cut"]:
            facts["remarks"].append(
                "its cuts may split a character or a tool call, as the run's tokenizer lacks some "
                "of its ids. Set tokenizer.path to the tokenizer that wrote it."
            )
        return {**facts, "largest_tokens": largest}

    def sample(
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


def require_same_rows(file: IndexedFile, tokens: IndexedFile, by_token: bool) -> None:
    if len(file) != len(tokens) or (by_token and not np.array_equal(file.lengths, tokens.lengths)):
        raise UserError(f"{file.index_path}: its rows differ from {tokens.index_path}.")


class InstructionFiles(IndexedSamples):
    def __init__(self, prefix: str, request: DataRequest) -> None:
        self.request = request
        keys = ("input_ids", "attention_mask", "labels", *request.finetune.dataset_additional_keys)
        self.columns = [IndexedFile(column_prefix(prefix, key)) for key in keys]
        self.tokens, self.mask, self.labels, *self.additional = self.columns
        self.token_files, self.label_files = [self.tokens], [self.labels]

    def check_rows(self) -> None:
        for file in self.columns:
            require_same_rows(file, self.tokens, file is self.mask or file is self.labels)

    def write(self, prefix: Path, units: UnitFinder | None, reading: Reading) -> Facts:
        return write_samples(prefix, self._samples(units), reading)

    def _samples(self, units: UnitFinder | None) -> Iterator[Sample]:
        for row, (ids, mask, labels) in enumerate(zip(*self.columns[:3], strict=True)):
            where = f"{self.tokens.data_path}, sequence {row}"
            # A row that was packed neatly is taken apart again. 0 marks padding.
            edges = np.flatnonzero(np.diff(mask, prepend=0, append=0)).tolist()
            pieces = [slice(start, end) for start, end in pairwise(edges) if mask[start]]
            for piece in pieces or [slice(0)]:
                additional = [
                    self._value(file, row, piece, len(pieces)) for file in self.additional
                ]
                sample = self.sample(where, ids[piece], labels[piece], units)
                yield replace(sample, additional=additional)

    def _value(self, file: IndexedFile, row: int, piece: slice, pieces: int) -> np.ndarray:
        values = file[row]
        if values.dtype.kind != "f":
            if pieces > 1:
                raise UserError(
                    f"{file.data_path}: the text of a packed row cannot be split again."
                )
            return values
        if len(values) not in (1, self.tokens.lengths[row]) or not np.isfinite(values).all():
            raise UserError(
                f"{file.data_path}, sequence {row}: needs one finite number, or one for each token."
            )
        return values[piece] if len(values) > 1 else values


def write_instruction_files(prefix: Path, parts: list[SampleRows], request: DataRequest) -> None:
    writers: dict[str, IndexedWriter] = {}
    with ExitStack() as stack:
        for row in (part.row(0, index) for part in parts for index in range(len(part))):
            segments = segment_ids(row.segment_lengths)
            columns = {
                "input_ids": row.input_ids,
                "attention_mask": segments
                if request.dataset.reset_attention_mask
                else segments > 0,
                "labels": np.concatenate([[IGNORED], row.labels[:-1]]),
            }
            for name, values in row.additional.items():
                if values.dtype.kind != "f" and request.dataset.pack:
                    raise UserError(
                        f"finetune.dataset_additional_keys: {name} is text, which packed files "
                        "cannot keep apart. Prepare without packing, and pack when you train."
                    )
                is_one_number = values.dtype.kind == "f" and (values == values[0]).all()
                columns[name] = values[:1] if is_one_number else values
            for name, values in columns.items():
                if name not in writers:
                    dtype = np.float32 if values.dtype.kind == "f" else np.int32
                    writer = IndexedWriter(column_prefix(prefix, name), dtype)
                    writers[name] = stack.enter_context(writer)
                writers[name].add(values)
