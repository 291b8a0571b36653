"""MindSpeed-LLM's pairwise files: the ids and labels of each answer, sequence i being pair i."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from launcher.data.cache import Facts
from launcher.data.chat.units import UnitFinder
from launcher.data.indexed import SIDES, IndexedFile, IndexedWriter, column_prefix
from launcher.data.instruction_files import IndexedSamples, require_same_rows
from launcher.data.pairs import write_pairs
from launcher.data.reading import Reading
from launcher.data.request import DataRequest
from launcher.data.samples import Sample
from launcher.data.source import Source

COLUMNS = [f"{side}_{column}" for side in SIDES for column in ("input_ids", "labels")]


class PairFiles(IndexedSamples):
    def __init__(self, prefix: str, request: DataRequest) -> None:
        self.request = request
        self.columns = [IndexedFile(column_prefix(prefix, key)) for key in COLUMNS]
        self.token_files, self.label_files = self.columns[0::2], self.columns[1::2]

    def check_rows(self) -> None:
        for tokens, labels in zip(self.token_files, self.label_files, strict=True):
            require_same_rows(tokens, self.columns[0], by_token=False)
            require_same_rows(labels, tokens, by_token=True)

    def write(self, prefix: Path, units: UnitFinder | None, reading: Reading) -> Facts:
        return write_pairs(prefix, self._pairs(units), reading)

    def _pairs(self, units: UnitFinder | None) -> Iterator[tuple[Sample, Sample]]:
        for row, values in enumerate(zip(*self.columns, strict=True)):
            where = f"{self.columns[0].data_path}, sequence {row}"
            chosen, rejected = (
                self.sample(where, values[at], values[at + 1], units) for at in (0, 2)
            )
            yield chosen, rejected


def write_pair_files(prefix: Path, sources: Sequence[Source]) -> None:
    with ExitStack() as stack:
        writers = [
            stack.enter_context(IndexedWriter(column_prefix(prefix, key), np.int32))
            for key in COLUMNS
        ]
        for source in sources:
            assert source.labels is not None
            for number, sample in enumerate(zip(source.tokens, source.labels, strict=True)):
                for writer, values in zip(writers[number % 2 * 2 :], sample, strict=False):
                    writer.add(values)
