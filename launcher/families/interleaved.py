"""Files that fuse some of the matrices that we fuse, and group their rows in another way."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from launcher.families.stored import StoredAs, grouped, ungrouped

if TYPE_CHECKING:
    from torch import Tensor


class Mix(NamedTuple):
    """A stored tensor: the next so many of our matrices, which take turns in so many groups."""

    matrices: int
    groups: int = 1


@dataclass(frozen=True)
class Interleaved(StoredAs):
    """There is one of `mixes` for each name."""

    mixes: tuple[Mix, ...] = ()

    def split(self, values: Tensor) -> list[Tensor]:
        fusion = self._fusion
        matrices = iter(ungrouped(values, self._matrix_rows(), fusion.groups))
        return [grouped(list(islice(matrices, count)), groups) for count, groups in self.mixes]

    def join(self, pieces: list[Tensor]) -> Tensor:
        matrices = []
        for piece, rows, mix in zip(pieces, self._rows_by_name(), self.mixes, strict=True):
            matrices += ungrouped(piece, rows, mix.groups)
        return grouped(matrices, self._fusion.groups)

    def _rows_by_name(self) -> list[list[int]]:
        rows = iter(self._matrix_rows())
        return [list(islice(rows, mix.matrices)) for mix in self.mixes]

    def _stored_rows(self) -> list[int]:
        return [sum(rows) for rows in self._rows_by_name()]
