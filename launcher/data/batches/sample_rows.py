"""Rows of instruction data: a sample, a pair of them, or several that are packed."""

from collections.abc import Sequence

import numpy as np

from launcher.data.batches.collate import IGNORED, Row
from launcher.data.batches.cuts import RowKey, SampleCut, TokenRanges
from launcher.data.request import DataRequest
from launcher.data.source import Source


class SampleRows:
    def __init__(
        self, source: Source, samples: np.ndarray, request: DataRequest, first_id: int = 0
    ) -> None:
        self.source = source
        self.first_id, self.sides = first_id, len(request.sides)
        # A pair counts as one sample.
        self.samples, self.units = samples, len(samples)
        lengths = source.tokens.lengths.reshape(-1, self.sides)[samples].sum(axis=1)
        self.tokens = int(lengths.sum())
        self.row_length = request.seq_length if request.dataset.pack else 0
        self.whole = SampleCut(lengths, np.arange(len(samples)), self.row_length)

    def __len__(self) -> int:
        return len(self.whole)

    def cut(self, row_length: int) -> SampleCut:
        if row_length == self.row_length:
            return self.whole
        return SampleCut(self.whole.lengths, np.arange(self.units), row_length)

    def row_id(self, index: int) -> int:
        """Of a row that is not packed: its number among the rows of all sources."""
        return self.first_id + int(self.samples[index])

    def row(self, epoch: int, key: RowKey) -> list[Row]:
        assert not isinstance(key, TokenRanges)
        numbers = self.samples[key if isinstance(key, np.ndarray) else self.whole.members_of(key)]
        return [self._side(numbers, side) for side in range(self.sides)]

    def _side(self, numbers: np.ndarray, side: int) -> Row:
        source, samples = self.source, numbers * self.sides + side
        assert source.labels is not None
        lengths = source.tokens.lengths[samples]
        # A sample's first token has no label, so after the shift none crosses a boundary.
        labels = np.concatenate([*(source.labels[sample] for sample in samples), [IGNORED]])[1:]
        return Row(
            input_ids=np.concatenate([source.tokens[sample] for sample in samples]),
            labels=labels,
            segment_lengths=lengths,
            document_ids=self.first_id + numbers,
            additional={
                name: _join([column[sample] for sample in samples], lengths.tolist())
                for name, column in source.additional.items()
            },
        )


def _join(values: Sequence[np.ndarray], lengths: Sequence[int]) -> np.ndarray:
    if values[0].dtype.kind == "f":
        values = [np.broadcast_to(*pair) for pair in zip(values, lengths, strict=True)]
    return np.concatenate(values)
