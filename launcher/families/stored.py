"""How Hugging Face's files hold one of our tensors. Names and shapes need no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from launcher.families.tensors import Fusion, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor


def place_in_stack(name: str) -> tuple[str, int] | None:
    """A name such as "down_proj[3]" means that slice of a tensor which holds all the experts."""
    match = re.fullmatch(r"(.+)\[(\d+)\]", name)
    return None if match is None else (match[1], int(match[2]))


class Mix(NamedTuple):
    """A stored tensor: the next so many of our matrices, which take turns in so many groups."""

    matrices: int
    groups: int = 1


@dataclass(frozen=True)
class StoredAs:
    """Which of the matrices that we fuse lie in which stored tensor, and how."""

    tensor: TensorSpec
    names: tuple[str, ...]
    # As [inputs, outputs].
    is_transposed: bool = False
    # One for each name. Without them each name has one matrix, or a single name has all in a row.
    mixes: tuple[Mix, ...] = ()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = [(sum(rows), *self.tensor.shape[1:]) for rows, _ in self._stored_rows()]
        turned = [shape[::-1] if self.is_transposed else shape for shape in shapes]
        return dict(zip(self.names, turned, strict=True))

    def split(self, values: Tensor) -> list[Tensor]:
        """Our tensor as one for each name."""
        matrices = iter(ungrouped(values, self._matrix_rows(), self._fusion.groups))
        pieces = [
            grouped(groups, *islice(matrices, len(rows))) for rows, groups in self._stored_rows()
        ]
        return [piece.t() if self.is_transposed else piece for piece in pieces]

    def join(self, pieces: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        matrices = []
        for piece, (rows, groups) in zip(pieces, self._stored_rows(), strict=True):
            matrices += ungrouped(piece.t() if self.is_transposed else piece, rows, groups)
        return grouped(self._fusion.groups, *matrices).contiguous()

    @property
    def modules(self) -> list[str]:
        """For each name, the last part of its module's, such as q_proj."""
        return [name.rpartition(".")[0].rpartition(".")[2] for name in self.names]

    @property
    def places(self) -> tuple[int, ...]:
        """For each matrix that we fuse, which of the names holds it."""
        return tuple(at for at, (rows, _) in enumerate(self._stored_rows()) for _ in rows)

    @property
    def _fusion(self) -> Fusion:
        return self.tensor.fusion or Fusion(self.tensor.shape[:1])

    def _matrix_rows(self) -> list[int]:
        return [self._fusion.groups * rows for rows in self._fusion.rows]

    def _stored_rows(self) -> list[tuple[list[int], int]]:
        """For each name, the rows of each of its matrices, and its groups."""
        rows, count = iter(self._matrix_rows()), len(self._fusion.rows)
        mixes = self.mixes or ([Mix(count)] if len(self.names) == 1 else [Mix(1)] * count)
        return [(list(islice(rows, mix.matrices)), mix.groups) for mix in mixes]


def with_a_column_for_each_part(up: Tensor, parts: Tensor) -> Tensor:
    """B for the As of separate parts: each row is zero but for the columns of its own A.

    `parts` is [rows, As], from `parts_of_rows`.
    """
    return (parts[:, :, None] * up[:, None, :]).flatten(1)


def parts_of_rows(weight: TensorSpec) -> Tensor:
    """[rows, As]: 1 where a row of the whole weight belongs to the part of that A."""
    import torch

    assert weight.fusion is not None
    in_group = torch.tensor(weight.lora_parts).repeat_interleave(torch.tensor(weight.fusion.rows))
    numbers = torch.arange(max([0, *weight.lora_parts]) + 1)
    return (in_group.repeat(weight.fusion.groups)[:, None] == numbers).float()


def grouped(groups: int, *matrices: Tensor) -> Tensor:
    """One tensor that holds, for each group, its rows of every matrix."""
    import torch

    if len(matrices) == 1:  # such as the embedding, which is too large to copy for nothing
        return matrices[0]
    return torch.cat([each.unflatten(0, (groups, -1)) for each in matrices], dim=1).flatten(0, 1)


def ungrouped(values: Tensor, rows: list[int], groups: int) -> list[Tensor]:
    """The inverse of `grouped`. `rows` are those of each whole matrix."""
    parts = values.unflatten(0, (groups, -1)).split([each // groups for each in rows], dim=1)
    return [part.flatten(0, 1) for part in parts]
