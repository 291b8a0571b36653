"""Matrices in FP8, and their matmuls in the one form that every GPU with FP8 takes.

That form is `left @ right.T`, both contiguous, with one fp32 scale each, and with widths that are
multiples of 16. Scales for each row would need CUTLASS before cuBLAS 12.9, and on all but Hopper.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.choosing import Outcome, first_that_work
from launcher.devices.extensions import optional_module
from launcher.devices.kernels import Candidate, compiled
from launcher.devices.kernels.fallback import without_fallbacks
from launcher.rules.fp8 import FP8_MULTIPLE

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# For a tensor of zeros. The product of two such scales is still a normal number in fp32.
SMALLEST_SCALE = 2.0**-60


class Scaled(NamedTuple):
    """It stands for `values * scale`."""

    values: Tensor
    scale: Tensor


def scale_of_magnitudes(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The smallest power of two that brings each into the type's range.

    Dividing by it is exact. So, short of underflow, a value is rounded in the same way whichever
    others share its scale, and the layout and the micro-batch hardly matter.
    """
    return (largest.float() / torch.finfo(dtype).max).clamp(min=SMALLEST_SCALE).log2().ceil().exp2()


def scale_for(values: Tensor, dtype: torch.dtype) -> Tensor:
    if not values.numel():  # an expert can be sent no tokens
        return values.new_ones(1, dtype=torch.float32)
    lowest, highest = values.aminmax()
    return scale_of_magnitudes(torch.maximum(-lowest, highest), dtype).view(1)


def cast(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (values / scale.to(values.dtype)).to(dtype).contiguous()


def transpose(values: Tensor) -> Tensor:
    """Of the last two dimensions. Zeros fill the new rows up to a width that a matmul takes."""
    as_bytes = values.view(torch.uint8).mT
    if missing := -as_bytes.shape[-1] % FP8_MULTIPLE:
        as_bytes = functional.pad(as_bytes, (0, missing))
    return as_bytes.contiguous().view(values.dtype)


@dataclass(frozen=True)
class Fp8Kernels:
    """They are apart from `Kernels`, so that only a run in fp8 compiles and tries them."""

    scale_for: Callable[..., Tensor] = scale_for
    cast: Callable[..., Tensor] = cast
    transpose: Callable[..., Tensor] = transpose
    outcomes: tuple[Outcome, ...] = ()


def quantised(values: Tensor, dtype: torch.dtype = E4M3) -> Scaled:
    kernels, values = fp8_kernels_for(values.device), values.detach()
    scale = kernels.scale_for(values, dtype)
    return Scaled(kernels.cast(values, scale, dtype), scale)


def transposed(matrix: Scaled) -> Scaled:
    return Scaled(fp8_kernels_for(matrix.values.device).transpose(matrix.values), matrix.scale)


def matmul(
    left: Scaled, right: Scaled, dtype: torch.dtype = torch.bfloat16, is_forward: bool = False
) -> Tensor:
    """left @ right.T. Forward may sum in fewer bits, which a gradient's long sums cannot bear."""
    if not len(left.values):
        return left.values.new_empty(0, len(right.values), dtype=dtype)
    # The operator under `functional.scaled_mm`'s older name, which torch_npu has too.
    return torch._scaled_mm(
        left.values,
        right.values.t(),
        left.scale,
        right.scale,
        out_dtype=dtype,
        use_fast_accum=is_forward,
    )


def _compiled(function: Callable[..., Tensor], name: str) -> Candidate:
    def load(dtype: torch.dtype) -> Callable[..., Tensor]:
        optional_module("triton")
        return compiled.with_compiler(function)

    return Candidate(function.__name__, name, load)


CUDA_CANDIDATES = (
    _compiled(scale_for, "compiled FP8 scales"),
    _compiled(cast, "compiled casts to FP8"),
    _compiled(transpose, "compiled FP8 transposes"),
)


def _trial_arguments(operation: str, device: torch.device) -> list[Any]:
    values = torch.randn(50, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    arguments: dict[str, list[Any]] = {
        "scale_for": [values, E4M3],
        "cast": [values, scale_for(values, E4M3), E4M3],
        "transpose": [values.to(E4M3)],
    }
    return [each.to(device) if isinstance(each, Tensor) else each for each in arguments[operation]]


def choose(candidates: Sequence[Candidate], device: torch.device) -> Fp8Kernels:
    def load_and_try(candidate: Candidate) -> Callable[..., Tensor]:
        kernel, operation = candidate.load(torch.bfloat16), candidate.operation
        with without_fallbacks():
            found = kernel(*_trial_arguments(operation, device)).cpu()
        plain = getattr(Fp8Kernels(), operation)
        expected = plain(*_trial_arguments(operation, torch.device("cpu")))
        if found.stride() != expected.stride() or not found.float().equal(expected.float()):
            raise ArithmeticError("it differs from torch")
        return kernel

    chosen, outcomes = first_that_work(candidates, load_and_try)
    return Fp8Kernels(**chosen, outcomes=outcomes)


@cache
def fp8_kernels_for(device: torch.device) -> Fp8Kernels:
    return choose(CUDA_CANDIDATES if device.type == "cuda" else (), device)
