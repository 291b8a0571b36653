"""One matmul for each of many experts in a single call, on torch's `grouped_mm`.

Rows are sorted by group, and `ends` (int32, on the rows' device) says where each group's rows end.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

# grouped_mm takes only strides that are multiples of this.
ALIGNMENT_BYTES = 16


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[row, inputs] times [group, inputs, outputs]."""
    output = functional.grouped_mm(_aligned(rows), _aligned(matrices), offs=ends)
    return output.contiguous()


def add_unless_empty(totals: Tensor, products: Tensor, ends: Tensor) -> None:
    """Some devices leave an empty group's product unwritten."""
    is_empty = (ends == functional.pad(ends[:-1], (1, 0)))[:, None, None]
    # Compiled, a change in place would be written back to `products`.
    mask = products.masked_fill if torch.compiler.is_compiling() else products.masked_fill_
    totals.add_(mask(is_empty, 0))


def add_grouped_matmul(
    totals: Tensor,
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    add: Callable[..., None] = add_unless_empty,
) -> None:
    """totals[group] += left[its rows].T @ right[its rows], where `totals` is fp32."""
    add(totals, functional.grouped_mm(_aligned(left).t(), _aligned(right), offs=ends), ends)


def _filled_groups(ends: Tensor) -> list[tuple[int, slice]]:
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return [(group, slice(start, end)) for group, (start, end) in bounds if end > start]


def matmul_by_group(
    matmul: Callable[..., Tensor], rows: Tensor, matrices: Tensor, ends: Tensor
) -> Tensor:
    """`grouped_matmul` as one call for each group. The host must read `ends`."""
    output = rows.new_empty(len(rows), matrices.shape[2])
    for group, own in _filled_groups(ends):
        matmul(rows[own], matrices[group], output[own])
    return output


def add_matmul_by_group(
    add_matmul: Callable[..., None], totals: Tensor, left: Tensor, right: Tensor, ends: Tensor
) -> None:
    for group, own in _filled_groups(ends):
        add_matmul(totals[group], left[own].t(), right[own])


def _aligned(matrices: Tensor) -> Tensor:
    """The same values, with a gap after each row if grouped_mm needs one."""
    size = matrices.element_size()
    unit, (row_step, column_step) = ALIGNMENT_BYTES // size, matrices.stride()[-2:]
    height, width = matrices.shape[-2:]
    by_rows = column_step == 1 and row_step >= width and row_step % unit == 0
    by_columns = row_step == 1 and column_step >= height and column_step % unit == 0
    # torch reads a matrix that could be either as one of columns.
    is_ambiguous = row_step == 1 and not by_columns
    if (by_rows or by_columns) and not is_ambiguous and matrices.storage_offset() % unit == 0:
        return matrices
    padded = matrices.new_zeros(*matrices.shape[:-1], width + -width % unit)
    return padded[..., :width].copy_(matrices)


def sum_of_rows(rows: Tensor, places: Tensor) -> Tensor:
    """For each row of `places`, the sum of the rows that it names."""
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


def sum_of_rows_in_one_pass(rows: Tensor, places: Tensor) -> Tensor:
    with torch.no_grad():
        return functional.embedding_bag(places, rows.detach(), mode="sum")
