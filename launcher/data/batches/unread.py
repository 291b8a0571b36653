"""Works out from a source's position which of its rows are read, and which come next."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from launcher.data.batches.collate import Rows
from launcher.data.batches.cuts import Cut, RowKey
from launcher.data.batches.order import EPOCH_STREAM, SOURCE_STREAM, permutation
from launcher.data.batches.positions import EpochReading, Position


class Unread:
    """For the open sources of a run. `source` is a number in `training`."""

    def __init__(self, training: Sequence[Rows]) -> None:
        self.training = training
        self._shuffled = lru_cache(2 * len(training) + 2)(permutation)
        self._cut = lru_cache(3 * len(training))(self._cut_after)
        self._jointly_read = lru_cache(1)(_jointly_read)

    def next_row(self, source: int, position: Position) -> RowKey:
        reading = position.readings[-1]
        index = reading.taken
        if reading.seed is not None:
            index = int(self._order(position)[index])
        if len(position.readings) == 1:
            return index
        return self._cut_of(source, position).key(index, position.readings[0].seed)

    def tokens_read(self, source: int, position: Position) -> int:
        unread = int(self._cut_of(source, position).row_tokens() @ ~self._is_read(position))
        return (position.epoch + 1) * position.source.tokens - unread

    def rows_read(self, position: Position) -> int:
        """Over all epochs, in rows of the present length. The source has its own order."""
        reading = position.readings[-1]
        return (position.epoch + 1) * position.source.rows - reading.rows + reading.taken

    def reopened(self, source: int, position: Position, seed: int | None) -> Position:
        """The position in an order of its own, under this seed and its source's row length."""
        extent, last = position.source, position.readings[-1]
        if (last.row_length, last.seed, last.joint_rows) == (extent.row_length, seed, None):
            return position
        done = replace(position, readings=tuple(each for each in position.readings if each.taken))
        if not done.readings:
            return Position.at_start(extent, position.stream, seed, position.epoch)
        if not (rows := len(self._cut(source, done, extent.row_length))):
            return Position.at_start(extent, position.stream, seed, position.epoch + 1)
        return replace(done, readings=(*done.readings, EpochReading(extent.row_length, seed, rows)))

    def _cut_of(self, source: int, position: Position) -> Cut:
        """The rows of its last reading."""
        *earlier, last = position.readings
        return self._cut(source, replace(position, readings=tuple(earlier)), last.row_length)

    def _cut_after(self, source: int, position: Position, row_length: int) -> Cut:
        if not position.readings:
            return self.training[source].cut(row_length)
        return self._cut_of(source, position).without(self._is_read(position), row_length)

    def _order(self, position: Position) -> np.ndarray:
        *earlier, last = position.readings
        stream = [SOURCE_STREAM, position.stream, position.epoch]
        return self._shuffled(last.rows, last.seed, *stream, *[len(earlier)] * bool(earlier))

    def _is_read(self, position: Position) -> np.ndarray:
        """For each row of its last reading."""
        last = position.readings[-1]
        if last.seed is None:
            return np.arange(last.rows) < last.taken - last.offset
        if last.joint_rows:
            is_read = self._jointly_read(last.joint_rows, last.seed, position.epoch, last.taken)
            return is_read[last.offset : last.offset + last.rows]
        return _marked(self._order(position), last.taken)


def _jointly_read(rows: int, seed: int, epoch: int, taken: int) -> np.ndarray:
    return _marked(permutation(rows, seed, EPOCH_STREAM, epoch), taken)


def _marked(order: np.ndarray, taken: int) -> np.ndarray:
    is_read = np.zeros(len(order), dtype=bool)
    is_read[order[:taken]] = True
    return is_read
