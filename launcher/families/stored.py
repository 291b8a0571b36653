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

        if (fusion := self._fusion).groups > 1:
            parts = values.unflatten(0, (fusion.groups, -1)).split(fusion.rows, dim=1)
            values = torch.cat([part.flatten(0, 1) for part in parts])
        pieces = values.split(self._stored_rows())
        return [piece.t() if self.is_transposed else piece for piece in pieces]

    def join(self, pieces: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        import torch

        pieces = [piece.t() if self.is_transposed else piece for piece in pieces]
        values = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if (fusion := self._fusion).groups > 1:
            parts = values.split([fusion.groups * rows for rows in fusion.rows])
            grouped = [part.unflatten(0, (fusion.groups, -1)) for part in parts]
            values = torch.cat(grouped, dim=1).flatten(0, 1)
        return values.contiguous()

    @property
    def _fusion(self) -> Fusion:
        return self.tensor.fusion or Fusion(self.tensor.shape[:1])

    def _stored_rows(self) -> list[int]:
        if len(self.names) == 1:
            return [self.tensor.shape[0]]
        return [self._fusion.groups * rows for rows in self._fusion.rows]
