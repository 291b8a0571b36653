"""The experts' grouped matmuls from factors in E4M3, the one type that Hopper's kernel takes.

Elsewhere the factors are widened again, which gives the same numbers and no speed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from launcher.devices.kernels import kernels_for
from launcher.devices.kernels.fp8_values import Scaled
from launcher.rules.fp8 import FP8_MULTIPLE

# For scaled_grouped_mm.
MOST_GROUPS = 1023


def grouped_matmul(rows: Scaled, matrices: Scaled, ends: Tensor) -> Tensor:
    """[row, inputs] times the transposes of [group, outputs, inputs]. Rows may have own scales."""
    kernels = kernels_for(ends.device, torch.bfloat16)
    return kernels.grouped_matmul(rows.in_bf16(), matrices.in_bf16().mT, ends)


def add_grouped_matmul(totals: Tensor, left: Scaled, right: Scaled, ends: Tensor) -> None:
    """totals[group] += left[its rows].T @ right[its rows]. Columns may have own scales."""
    kernels = kernels_for(ends.device, torch.bfloat16)
    kernels.add_grouped_matmul(totals, left.in_bf16(), right.in_bf16(), ends)


def _scales(factor: Scaled, *shape: int) -> Tensor:
    """scaled_grouped_mm takes one for each row of the left factor, and each column of the right."""
    return factor.scale.flatten().expand(shape).contiguous()


def scaled_grouped_matmul(rows: Scaled, matrices: Scaled, ends: Tensor) -> Tensor:
    if len(ends) > MOST_GROUPS:
        return grouped_matmul(rows, matrices, ends)
    scales = _scales(rows, len(rows.values)), _scales(matrices, *matrices.values.shape[:2])
    return torch._scaled_grouped_mm(
        rows.values, matrices.values.mT, *scales, offs=ends, out_dtype=torch.bfloat16
    )


def add_scaled_grouped_matmul(
    transpose: Callable[[Tensor], Tensor], totals: Tensor, left: Scaled, right: Scaled, ends: Tensor
) -> None:
    if len(ends) > MOST_GROUPS:
        add_grouped_matmul(totals, left, right, ends)
        return
    rows, factors, scales = len(left.values), [], []
    places, padded_ends = _padded_groups(ends, rows)
    for factor in (left, right):
        as_bytes, width = factor.values.view(torch.uint8), factor.values.shape[1]
        # As many as there can be, so that the host need not wait for the groups' sizes.
        padded = as_bytes.new_zeros(rows + len(ends) * FP8_MULTIPLE, width)
        factors.append(transpose(padded.index_copy_(0, places, as_bytes).view(factor.values.dtype)))
        scales.append(_scales(factor, len(ends), width).flatten())
    products = torch._scaled_grouped_mm(
        factors[0], factors[1].t(), scales[0], scales[1], offs=padded_ends, out_dtype=torch.bfloat16
    )
    totals.add_(products)


def _padded_groups(ends: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's place, and the groups' ends, once all have a positive multiple of 16 rows."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    added = counts.neg().remainder(FP8_MULTIPLE).where(counts > 0, FP8_MULTIPLE)
    added_so_far = added.cumsum(0, dtype=torch.int32)
    numbers = torch.arange(rows, dtype=torch.int32, device=ends.device)
    groups = torch.searchsorted(ends, numbers, right=True)
    return (numbers + (added_so_far - added)[groups]).long(), ends + added_so_far
