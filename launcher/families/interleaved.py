"""Files that fuse some of the matrices that we fuse, and group their rows in another way."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from launcher.families.stored import StoredAs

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
        matrices = iter(_ungrouped(values, self._matrix_rows(), fusion.groups))
        return [_grouped(list(islice(matrices, count)), groups) for count, groups in self.mixes]

    def join(self, pieces: list[Tensor]) -> Tensor:
        matrices = []
        for piece, rows, mix in zip(pieces, self._rows_by_name(), self.mixes, strict=True):
            matrices += _ungrouped(piece, rows, mix.groups)
        return _grouped(matrices, self._fusion.groups)

    def _matrix_rows(self) -> list[int]:
        return [self._fusion.groups * rows for rows in self._fusion.rows]

    def _rows_by_name(self) -> list[list[int]]:
        rows = iter(self._matrix_rows())
        return [list(islice(rows, mix.matrices)) for mix in self.mixes]

    def _stored_rows(self) -> list[int]:
        return [sum(rows) for rows in self._rows_by_name()]


def _grouped(matrices: list[Tensor], groups: int) -> Tensor:
    import torch

    return torch.cat([each.unflatten(0, (groups, -1)) for each in matrices], dim=1).flatten(0, 1)


def _ungrouped(values: Tensor, rows: list[int], groups: int) -> list[Tensor]:
    parts = values.unflatten(0, (groups, -1)).split([each // groups for each in rows], dim=1)
    return [part.flatten(0, 1) for part in parts]
