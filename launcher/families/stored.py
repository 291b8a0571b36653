"""How Hugging Face's files hold one of our tensors. Names and shapes need no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.families.tensors import Fusion, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor


def place_in_stack(name: str) -> tuple[str, int] | None:
    """A name such as "down_proj[3]" means that slice of a tensor which holds all the experts."""
    match = re.fullmatch(r"(.+)\[(\d+)\]", name)
    return None if match is None else (match[1], int(match[2]))


@dataclass(frozen=True)
class StoredAs:
    """The matrices that we fuse lie in one tensor each, or one after another in a single one.

    For any other arrangement, subclass it and override `Family.stored_as`.
    """

    tensor: TensorSpec
    names: tuple[str, ...]
    # As [inputs, outputs].
    is_transposed: bool = False

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = [(rows, *self.tensor.shape[1:]) for rows in self._stored_rows()]
        turned = [shape[::-1] if self.is_transposed else shape for shape in shapes]
        return dict(zip(self.names, turned, strict=True))

    def split(self, values: Tensor) -> list[Tensor]:
        """Our tensor as one for each name."""
        import torch

        if (groups := self._fusion.groups) > 1:
            values = torch.cat(ungrouped(values, self._matrix_rows(), groups))
        pieces = values.split(self._stored_rows())
        return [piece.t() if self.is_transposed else piece for piece in pieces]

    def join(self, pieces: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        import torch

        pieces = [piece.t() if self.is_transposed else piece for piece in pieces]
        values = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if (groups := self._fusion.groups) > 1:
            values = grouped(list(values.split(self._matrix_rows())), groups)
        return values.contiguous()

    @property
    def _fusion(self) -> Fusion:
        return self.tensor.fusion or Fusion(self.tensor.shape[:1])

    def _stored_rows(self) -> list[int]:
        return [self.tensor.shape[0]] if len(self.names) == 1 else self._matrix_rows()

    def _matrix_rows(self) -> list[int]:
        return [self._fusion.groups * rows for rows in self._fusion.rows]


def grouped(matrices: list[Tensor], groups: int) -> Tensor:
    """One tensor that holds, for each group, its rows of every matrix."""
    import torch

    return torch.cat([each.unflatten(0, (groups, -1)) for each in matrices], dim=1).flatten(0, 1)


def ungrouped(values: Tensor, rows: list[int], groups: int) -> list[Tensor]:
    """The inverse of `grouped`. `rows` are those of each whole matrix."""
    parts = values.unflatten(0, (groups, -1)).split([each // groups for each in rows], dim=1)
    return [part.flatten(0, 1) for part in parts]
