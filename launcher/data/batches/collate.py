"""Turns rows into the arrays of a micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from launcher.data.batches.cuts import Cut, RowKey
from launcher.data.request import DataRequest

IGNORED = -100
DEFAULT_PADDING_UNIT = 8
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Row:
    input_ids: np.ndarray
    # Shifted: the token that follows each input.
    labels: np.ndarray
    # Of each document or sample in the row.
    segment_lengths: np.ndarray
    document_ids: np.ndarray
    # A number for each token (float32), or the token ids of a text.
    additional: Arrays = field(default_factory=dict)


class Rows(Protocol):
    """One part of one source."""

    # The id of the source's first document.
    first_id: int
    # What its rows are made of: tokens of text, or samples.
    units: int
    tokens: int
    # The tokens that fill a row. 0 where each sample is a row.
    row_length: int

    def __len__(self) -> int: ...

    def cut(self, row_length: int) -> Cut:
        """A whole epoch, in rows of that length."""

    def row(self, epoch: int, key: RowKey) -> list[Row]:
        """One for each side: a batch holds a pair as two rows of tokens."""


def filler_like(row: Row) -> Row:
    """Completes an evaluation batch. It has one token, so that attention has something to see."""
    return Row(
        input_ids=row.input_ids[:1],
        labels=np.array([IGNORED]),
        segment_lengths=np.array([1]),
        document_ids=row.document_ids[:0],
        additional={name: values[:1] for name, values in row.additional.items()},
    )


def batch_width(longest: int, request: DataRequest) -> int:
    if longest <= request.seq_length and not request.finetune.no_pad_to_seq_lengths:
        return request.seq_length
    unit = request.dataset.pad_to_multiple_of or DEFAULT_PADDING_UNIT
    return longest + -longest % math.lcm(unit, request.width_multiple)


def collate(rows: Sequence[Row], request: DataRequest, pad_id: int) -> Arrays:
    options = request.dataset
    lengths = [len(row.input_ids) for row in rows]
    width = batch_width(max(lengths), request)
    batch = {
        "input_ids": _stack([row.input_ids for row in rows], pad_id, width),
        "labels": _stack([row.labels for row in rows], IGNORED, width),
        "position_ids": _stack(
            [_positions(row, options.reset_position_ids) for row in rows], 0, width
        ),
        "lengths": np.array(lengths, dtype=np.int64),
    }
    if options.reset_attention_mask:
        batch["segment_ids"] = _stack([segment_ids(row.segment_lengths) for row in rows], 0, width)
    if options.return_document_ids or request.finetune.scores_rows:
        # Once for each pair. A filler's is -1.
        batch["document_ids"] = _stack(
            [row.document_ids for row in rows[:: len(request.sides)]], -1
        )
    for name, first in rows[0].additional.items():
        values = [row.additional[name] for row in rows]
        is_number = first.dtype.kind == "f"
        batch[name] = _stack(values, 0, width, np.float32) if is_number else _stack(values, pad_id)
    return batch


def segment_ids(segment_lengths: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(1, len(segment_lengths) + 1), segment_lengths)


def _positions(row: Row, restart: bool | None) -> np.ndarray:
    positions = np.arange(len(row.input_ids))
    if restart:
        starts = np.cumsum(row.segment_lengths) - row.segment_lengths
        positions -= np.repeat(starts, row.segment_lengths)
    return positions


def _stack(
    rows: Sequence[np.ndarray], padding: int, width: int | None = None, dtype: type = np.int64
) -> np.ndarray:
    stacked: np.ndarray = np.full((len(rows), width or max(1, *map(len, rows))), padding, dtype)
    for target, values in zip(stacked, rows, strict=True):
        target[: len(values)] = values
    return stacked
