"""Values in FP8 with their scales, in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from launcher.rules.fp8 import FP8_MULTIPLE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# For a tensor of zeros. The product of two such scales is still a normal number in fp32.
SMALLEST_SCALE = 2.0**-60
LONGEST_ROW = 2048


class Scaled(NamedTuple):
    """It stands for `values * scale`."""

    values: Tensor
    scale: Tensor

    def in_bf16(self) -> Tensor:
        """Exactly, as the scale is a power of two."""
        return self.values.bfloat16().mul_(self.scale.bfloat16())


def scale_for(values: Tensor, dtype: torch.dtype, dim: int | None = None) -> Tensor:
    """The least power of two that brings all values, or those along `dim`, into the type's range.

    Dividing by it is exact. So, short of underflow, a value is rounded in the same way whichever
    others share its scale, and the layout and the micro-batch hardly matter.
    """
    if not values.numel():  # an expert can be sent no tokens
        return values.new_ones(1, dtype=torch.float32)
    least = _largest_magnitude(values, dim).float() / torch.finfo(dtype).max
    return torch.atleast_1d(least.clamp(min=SMALLEST_SCALE).log2().ceil().exp2())


def _largest_magnitude(values: Tensor, dim: int | None) -> Tensor:
    if not torch.compiler.is_compiling():  # `abs` would be a copy
        lowest, highest = values.aminmax() if dim is None else values.aminmax(dim=dim, keepdim=True)
        return torch.maximum(-lowest, highest)
    if dim is not None:
        return values.abs().amax(dim, keepdim=True)
    # Rows first, so that the kernel which makes the values can find their largest too.
    return _in_short_rows(values).abs().amax(-1).amax()


def _in_short_rows(values: Tensor) -> Tensor:
    """The compiler reads longer rows 8 bytes at a time, in place of 16."""
    width = values.shape[-1]
    for pieces in range(math.ceil(width / LONGEST_ROW), width // FP8_MULTIPLE + 1):
        if width % (pieces * FP8_MULTIPLE) == 0:
            return values.unflatten(-1, (pieces, -1))
    return values


def cast(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (values / scale.to(values.dtype)).to(dtype).contiguous()


def transpose(values: Tensor) -> Tensor:
    """Of the last two dimensions. Zeros fill the new rows up to a width that a matmul takes."""
    as_bytes = values.view(torch.uint8).mT
    missing = -as_bytes.shape[-1] % FP8_MULTIPLE
    # A compiled graph must not depend on the number of tokens.
    if torch.compiler.is_compiling() or missing:
        as_bytes = functional.pad(as_bytes, (0, missing))
    return as_bytes.contiguous().view(values.dtype)
