"""What is unread of a source's epoch, cut into rows of some length."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from launcher.data.batches.packing import pack


class TokenRanges(NamedTuple):
    """A row of text, as [start, end) pairs of the inputs in an epoch's joined documents."""

    # The seed that ordered those documents. None: file order.
    seed: int | None
    ranges: list[tuple[int, int]]


# A row: by its index in the whole epoch, or by the tokens or the samples that it is made of.
RowKey: TypeAlias = int | TokenRanges | np.ndarray


class Cut(Protocol):
    """Rows that hold some or all of an epoch."""

    def __len__(self) -> int: ...

    def row_tokens(self) -> np.ndarray:
        """The number of tokens in each row."""

    def key(self, index: int, seed: int | None) -> RowKey:
        """`seed` ordered the epoch's documents."""

    def without(self, is_read: np.ndarray, row_length: int) -> "Cut":
        """The content of the unread rows, in new rows."""


class TokenCut:
    """Ranges of text, laid end to end and cut every `row_length` tokens."""

    def __init__(
        self,
        tokens: int,
        row_length: int,
        find_ranges: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None,
    ) -> None:
        self.tokens, self.row_length = tokens, row_length
        self._find_ranges = find_ranges or (lambda: (np.array([0]), np.array([0, tokens])))

    @cached_property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each starts in the epoch, and their edges once they are laid end to end."""
        return self._find_ranges()

    def __len__(self) -> int:
        return -(-self.tokens // self.row_length)

    def row_tokens(self) -> np.ndarray:
        tokens = np.full(len(self), self.row_length)
        tokens[-1:] -= -self.tokens % self.row_length
        return tokens

    def key(self, index: int, seed: int | None) -> TokenRanges:
        starts, edges = self._ranges
        first, end = index * self.row_length, min((index + 1) * self.row_length, self.tokens)
        ranges = []
        for number in range(np.searchsorted(edges, first, "right") - 1, edges.searchsorted(end)):
            low, high = int(edges[number]), int(edges[number + 1])
            shift = int(starts[number]) - low
            ranges.append((max(first, low) + shift, min(end, high) + shift))
        return TokenRanges(seed, ranges)

    def without(self, is_read: np.ndarray, row_length: int) -> "TokenCut":
        def find_ranges() -> tuple[np.ndarray, np.ndarray]:
            starts, edges = self._ranges
            turns = (np.flatnonzero(is_read[1:] != is_read[:-1]) + 1) * self.row_length
            # Both are sorted, so this merges them far sooner than np.union1d does.
            bounds = np.sort(np.append(edges, turns), kind="stable")
            bounds = bounds[np.diff(bounds, prepend=-1) > 0]
            is_kept = ~is_read[bounds[:-1] // self.row_length]
            firsts, lengths = bounds[:-1][is_kept], np.diff(bounds)[is_kept]
            owners = np.searchsorted(edges, firsts, "right") - 1
            return starts[owners] + firsts - edges[owners], np.append(0, np.cumsum(lengths))

        unread = (len(self) - int(np.count_nonzero(is_read))) * self.row_length
        padding = 0 if is_read[-1] else -self.tokens % self.row_length
        return TokenCut(unread - padding, row_length, find_ranges)


class SampleCut:
    """Samples, one to a row if `row_length` is 0, and else packed.

    `lengths` has the tokens of every sample in the part, and `members` indexes it.
    """

    def __init__(self, lengths: np.ndarray, members: np.ndarray, row_length: int) -> None:
        self.lengths, self.is_packed = lengths, bool(row_length)
        # Row i holds members[edges[i] : edges[i + 1]].
        self.members, self.edges = members, np.arange(len(members) + 1)
        if row_length and len(members):
            rows = pack(lengths[members].tolist(), row_length)
            self.members = members[np.concatenate(rows)]
            self.edges = np.cumsum([0, *map(len, rows)])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def members_of(self, index: int) -> np.ndarray:
        return self.members[self.edges[index] : self.edges[index + 1]]

    def row_tokens(self) -> np.ndarray:
        ends = np.cumsum(self.lengths[self.members], dtype=np.int64)
        return np.diff(np.append(0, ends)[self.edges])

    def key(self, index: int, seed: int | None) -> RowKey:
        return self.members_of(index) if self.is_packed else int(self.members[index])

    def without(self, is_read: np.ndarray, row_length: int) -> "SampleCut":
        unread = self.members[np.repeat(~is_read, np.diff(self.edges))]
        return SampleCut(self.lengths, np.sort(unread), row_length)
