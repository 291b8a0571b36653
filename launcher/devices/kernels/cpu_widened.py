"""bf16 matmuls worked out in fp32, on processors where torch has only plain loops for them.

Those loops also sum in fp32 and round once, but take ten times as long or more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import UnavailableError
from launcher.devices.hardware import torch_loops_in_bf16
from launcher.devices.kernels import Candidate, portable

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


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return portable.grouped_matmul(rows.float(), matrices.float(), ends).to(rows.dtype)


def add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    portable.add_grouped_matmul(totals, left.float(), right.float(), ends)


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
)
