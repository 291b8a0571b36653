"""Rows of preference data. One row is a pair, which a batch holds as two rows of tokens."""

from collections.abc import Sequence

import numpy as np

from launcher.data.collate import IGNORED, Arrays, Row, collate
from launcher.data.request import DataRequest
from launcher.data.source import Source


class PairRows:
    def __init__(self, source: Source, pairs: np.ndarray, first_id: int = 0) -> None:
        self.source, self.pairs, self.first_id = source, pairs, first_id

    def __len__(self) -> int:
        return len(self.pairs)

    def pair_id(self, index: int) -> int:
        """Its number among the pairs of all sources."""
        return self.first_id + int(self.pairs[index])

    def row(self, epoch: int, index: int) -> Row:
        tokens, labels, first = self.source.tokens, self.source.labels, 2 * int(self.pairs[index])
        assert labels is not None
        return Row(
            input_ids=np.concatenate([tokens[first], tokens[first + 1]]),
            labels=np.concatenate([labels[first][1:], labels[first + 1], [IGNORED]]),
            segment_lengths=tokens.lengths[first : first + 2],
            document_ids=np.array([self.pair_id(index)]),
        )


def collate_pairs(pairs: Sequence[Row], request: DataRequest, pad_id: int) -> Arrays:
    """Row 2i is pair i's chosen sample, and row 2i + 1 its rejected one. A filler's id is -1."""
    batch = collate([side for pair in pairs for side in _sides(pair)], request, pad_id)
    batch["pair_ids"] = np.array([pair.document_ids.max(initial=-1) for pair in pairs])
    if "document_ids" in batch:
        batch["document_ids"] = batch["pair_ids"][:, None]
    return batch


def _sides(pair: Row) -> list[Row]:
    if len(pair.segment_lengths) == 1:
        return [pair, pair]  # a filler
    ids, labels = (
        np.split(each, pair.segment_lengths[:1]) for each in (pair.input_ids, pair.labels)
    )
    return [
        Row(ids[side], labels[side], pair.segment_lengths[side : side + 1], pair.document_ids)
        for side in range(2)
    ]
