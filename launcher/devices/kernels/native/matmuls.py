"""Matmuls that need no set-up for a new shape, and that add gradients to the buffer in fp32."""

import ctypes

import torch
from torch import Tensor

from launcher.devices.kernels.native.library import call, require, require_one_precision

# A matmul does about this many multiplications in the time that other work takes for one value.
MULTIPLICATIONS_FOR_A_VALUE = 32
# Well above the 64 bytes of alignment and the header that glibc asks a hole to have to spare.
SPARE_VALUES = 256


class Matrix(ctypes.Structure):
    """As in panels.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("row_step", ctypes.c_long),
        ("column_step", ctypes.c_long),
    )


def _with_a_unit_step(matrices: Tensor) -> Tensor:
    return (
        matrices
        if 1 in matrices.stride()[-2:]
        else matrices.clone(memory_format=torch.contiguous_format)
    )


def _matrix(matrices: Tensor) -> Matrix:
    return Matrix(matrices.data_ptr(), *matrices.stride()[-2:])


def _checked_ends(ends: Tensor, groups: int, rows: int) -> ctypes.Array:
    values = ends.tolist()
    require(
        len(values) == groups and values[-1] == rows and [0, *values] == sorted([0, *values]), ends
    )
    return (ctypes.c_int32 * groups)(*values)


def _one_group(rows: int) -> ctypes.Array:
    return (ctypes.c_int32 * 1)(rows)


def _multiply(rows: Tensor, matrices: Tensor, ends: ctypes.Array, output: Tensor) -> Tensor:
    depth, width = matrices.shape[-2:]
    require_one_precision(rows, matrices, output)
    require(rows.shape[1] == depth and output.shape == (len(rows), width), rows, matrices, output)
    if not (depth and output.numel()):
        return output.zero_()
    rows, matrices = _with_a_unit_step(rows), _with_a_unit_step(matrices)
    call(
        "grouped_matmul",
        *(_matrix(rows), _matrix(matrices), matrices.stride(0), output, output.stride(0)),
        *(ends, len(ends), depth, width),
        dtype=rows.dtype,
        values=output.numel() * depth // MULTIPLICATIONS_FOR_A_VALUE,
    )
    return output


def _add(totals: Tensor, left: Tensor, right: Tensor, ends: ctypes.Array) -> None:
    (height, depth), width = left.shape, right.shape[1]
    require_one_precision(left, right)
    is_buffer = totals.dtype == torch.float32 and totals.is_contiguous()
    fits = len(right) == depth and totals.shape[-2:] == (height, width)
    require(is_buffer and fits, totals, left, right)
    if not totals.numel():
        return
    left, right = _with_a_unit_step(left), _with_a_unit_step(right)
    call(
        "add_grouped_matmul",
        *(totals, _matrix(left), _matrix(right), ends, len(ends), height, width),
        dtype=left.dtype,
        values=left.numel() * width // MULTIPLICATIONS_FOR_A_VALUE,
    )


def _new_output(like: Tensor, height: int, width: int) -> Tensor:
    """A little longer than needed. Most outputs are freed soon, and glibc cannot put an aligned
    tensor into a hole of exactly its size.
    """
    return like.new_empty(height * width + SPARE_VALUES).resize_(height, width)


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if out is not None and out.stride(1) != 1:
        return out.copy_(matmul(left, right))
    output = _new_output(left, len(left), right.shape[1]) if out is None else out
    return _multiply(left, right, _one_group(len(left)), output)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    _add(total, left, right, _one_group(len(right)))


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    output = _new_output(rows, len(rows), matrices.shape[2])
    return _multiply(rows, matrices, _checked_ends(ends, len(matrices), len(rows)), output)


def add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    _add(totals, left.t(), right, _checked_ends(ends, len(totals), len(right)))
