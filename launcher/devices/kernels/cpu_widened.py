"""bf16 matmuls worked out in fp32, on processors where torch has only plain loops for them.

Those loops also sum in fp32 and round once, but take ten times as long or more.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import UnavailableError
from launcher.devices.hardware import torch_loops_in_bf16
from launcher.devices.kernels import Candidate, portable
from launcher.devices.kernels.blocked_attention import Scoring, blocked_attention

# Rows or columns widened at a time, so that the output layer is never copied whole.
TILE = 1024


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = left.new_empty(len(left), right.shape[1])
    widened = left.float()
    for tile, columns in zip(out.split(TILE, 1), right.split(TILE, 1), strict=True):
        tile.copy_(widened @ columns.float())
    return out


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    widened = right.float()
    for tile, rows in zip(total.split(TILE), left.split(TILE), strict=True):
        tile.addmm_(rows.float(), widened)


def _filled_groups(ends: Tensor) -> list[tuple[int, slice]]:
    """Each group that has rows, with them. One is widened at a time, and never the whole stack."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return [(group, slice(start, end)) for group, (start, end) in bounds if end > start]


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    output = rows.new_empty(len(rows), matrices.shape[2])
    for group, own in _filled_groups(ends):
        matmul(rows[own], matrices[group], output[own])
    return output


def add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    for group, own in _filled_groups(ends):
        add_matmul(totals[group], left[own].t(), right[own])


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """Blocks are widened one by one, so backward keeps only the 16-bit inputs."""
    return blocked_attention(query, key, value, None, Scoring(scale, dropout))


def _where_torch_loops(kernel: Callable[..., Any]) -> Callable[[torch.dtype], Any]:
    def load(dtype: torch.dtype) -> Callable[..., Any]:
        if dtype != torch.bfloat16 or not torch_loops_in_bf16():
            raise UnavailableError("it helps only in bf16, where oneDNN has none")
        return kernel

    return load


CANDIDATES = (
    Candidate("matmul", "widened matmuls", _where_torch_loops(matmul)),
    Candidate("add_matmul", "widened weight gradients", _where_torch_loops(add_matmul)),
    Candidate("grouped_matmul", "widened experts", _where_torch_loops(grouped_matmul)),
    Candidate(
        "add_grouped_matmul", "widened experts' gradients", _where_torch_loops(add_grouped_matmul)
    ),
    Candidate("attention", "widened attention", _where_torch_loops(attention)),
    Candidate(
        "packed_attention",
        "widened attention, packed",
        _where_torch_loops(partial(portable.packed_attention, attend=attention)),
    ),
)
