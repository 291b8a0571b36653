"""Matmuls in FP8, in the one form that every GPU with FP8 takes, and the kernels around them.

That form is `left @ right.T`, both contiguous, with one fp32 scale each, and with widths that are
multiples of 16. cuBLAS takes a scale for each row only on Hopper, and from CUDA 12.9 on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from launcher.devices.choosing import Outcome, first_that_work
from launcher.devices.extensions import UnavailableError, optional_module
from launcher.devices.kernels import Candidate, compiled, fp8_grouped, fp8_values, traced
from launcher.devices.kernels.cuda import HOPPER
from launcher.devices.kernels.fallback import without_fallbacks
from launcher.devices.kernels.fp8_values import E4M3, Scaled

# Of a grouped matmul's largest value. The other kernels must be exact.
TOLERANCE = 2e-2


@dataclass(frozen=True)
class Fp8Kernels:
    """They are apart from `Kernels`, so that only a run in fp8 compiles and tries them."""

    scale_for: Callable[..., Tensor] = fp8_values.scale_for
    cast: Callable[..., Tensor] = fp8_values.cast
    transpose: Callable[..., Tensor] = fp8_values.transpose
    grouped_matmul: Callable[..., Tensor] = fp8_grouped.grouped_matmul
    add_grouped_matmul: Callable[..., None] = fp8_grouped.add_grouped_matmul
    outcomes: tuple[Outcome, ...] = ()


def quantised(values: Tensor, dtype: torch.dtype = E4M3, dim: int | None = None) -> Scaled:
    """With one scale, or with one for all the values along `dim`."""
    kernels, values = kernels_on(values.device), values.detach()
    scale = kernels.scale_for(values, dtype, dim)
    return Scaled(kernels.cast(values, scale, dtype), scale)


def transposed(matrix: Scaled) -> Scaled:
    """Of a matrix, or a stack of them, with one scale."""
    return Scaled(kernels_on(matrix.values.device).transpose(matrix.values), matrix.scale)


def matmul(
    left: Scaled, right: Scaled, dtype: torch.dtype = torch.bfloat16, is_forward: bool = False
) -> Tensor:
    """left @ right.T. Forward may sum in fewer bits, which a gradient's long sums cannot bear."""
    if not len(left.values):
        return left.values.new_empty(0, len(right.values), dtype=dtype)
    # `functional.scaled_mm` in its older form, which torch_npu has too.
    return torch._scaled_mm(
        left.values,
        right.values.t(),
        left.scale,
        right.scale,
        out_dtype=dtype,
        use_fast_accum=is_forward,
    )


def _compiled(function: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    optional_module("triton")
    return compiled.with_compiler(function)


def _scaled_grouped_matmul(dtype: torch.dtype) -> Callable[..., Tensor]:
    _require_hopper()
    return fp8_grouped.scaled_grouped_matmul


def _add_scaled_grouped_matmul(dtype: torch.dtype) -> Callable[..., None]:
    _require_hopper()
    return partial(fp8_grouped.add_scaled_grouped_matmul, _compiled(fp8_values.transpose, dtype))


def _require_hopper() -> None:
    if torch.cuda.get_device_capability()[0] != HOPPER:
        raise UnavailableError("torch's kernel for fp32 scales is for Hopper")


CUDA_CANDIDATES = (
    Candidate("scale_for", "compiled FP8 scales", partial(_compiled, fp8_values.scale_for)),
    Candidate("cast", "compiled casts to FP8", partial(_compiled, fp8_values.cast)),
    Candidate("transpose", "compiled FP8 transposes", partial(_compiled, fp8_values.transpose)),
    Candidate("grouped_matmul", "experts in FP8", _scaled_grouped_matmul),
    Candidate("add_grouped_matmul", "experts' weight gradients in FP8", _add_scaled_grouped_matmul),
)


def _trial_result(operation: str, kernel: Callable[..., Any], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to(device)

    def scaled(*shape: int, dim: int | None = None) -> Scaled:
        values = random(*shape)
        scale = fp8_values.scale_for(values, E4M3, dim)
        return Scaled(fp8_values.cast(values, scale, E4M3), scale)

    # One group is empty, and none has a multiple of 16 rows.
    ends = torch.tensor([7, 7, 40, 50], dtype=torch.int32).to(device)
    totals = random(4, 32, 96).float()
    arguments = {
        "scale_for": (random(50, 96), E4M3, None),
        "cast": (random(50, 96), scaled(50, 96).scale * 2, E4M3),
        "transpose": (scaled(50, 96).values,),
        "grouped_matmul": (scaled(50, 96, dim=1), scaled(4, 32, 96), ends),
        "add_grouped_matmul": (totals, scaled(50, 32, dim=0), scaled(50, 96), ends),
    }
    result = kernel(*arguments[operation])
    return (totals if result is None else result).cpu()


def choose(candidates: Sequence[Candidate], device: torch.device) -> Fp8Kernels:
    def load_and_try(candidate: Candidate) -> Callable[..., Any]:
        kernel, operation = candidate.load(torch.bfloat16), candidate.operation
        with without_fallbacks():
            found = _trial_result(operation, kernel, device)
        expected = _trial_result(operation, getattr(Fp8Kernels(), operation), torch.device("cpu"))
        if (found.shape, found.stride()) != (expected.shape, expected.stride()):
            raise ArithmeticError("its result has another shape or layout than torch's")
        error = float((found.float() - expected.float()).abs().max() / expected.float().abs().max())
        if not error <= TOLERANCE * ("matmul" in operation):
            raise ArithmeticError(f"it differs from torch by {error:.2g} of the largest value")
        return kernel

    chosen, outcomes = first_that_work(candidates, load_and_try)
    return Fp8Kernels(**chosen, outcomes=outcomes)


@cache
def fp8_kernels_for(device: torch.device) -> Fp8Kernels:
    return choose(CUDA_CANDIDATES if device.type == "cuda" else (), device)


def kernels_on(device: torch.device) -> Fp8Kernels:
    return _TRACED if torch.compiler.is_compiling() else fp8_kernels_for(device)


def _grouped_matmul(*arguments: Tensor) -> Tensor:
    rows, matrices, ends = Scaled(*arguments[:2]), Scaled(*arguments[2:4]), arguments[4]
    if not len(rows.values):  # a rank's experts can be sent no tokens at all
        return _grouped_output(*arguments)
    return fp8_kernels_for(ends.device).grouped_matmul(rows, matrices, ends)


def _grouped_output(rows: Tensor, scale: Tensor, matrices: Tensor, *rest: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1], dtype=torch.bfloat16)


def _add_grouped_matmul(totals: Tensor, *arguments: Tensor) -> None:
    left, right, ends = Scaled(*arguments[:2]), Scaled(*arguments[2:4]), arguments[4]
    if len(left.values):
        fp8_kernels_for(ends.device).add_grouped_matmul(totals, left, right, ends)


_FACTORS = "Tensor left, Tensor left_scale, Tensor right, Tensor right_scale, Tensor ends"
# Each takes its two factors as values and scale.
grouped_matmul = traced.closed_operator(
    f"fp8_grouped_matmul({_FACTORS}) -> Tensor", _grouped_matmul, _grouped_output
)
add_grouped_matmul = traced.closed_operator(
    f"fp8_add_grouped_matmul(Tensor(a!) totals, {_FACTORS}) -> ()",
    _add_grouped_matmul,
    traced.nothing,
)
_TRACED = Fp8Kernels()
