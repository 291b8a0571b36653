"""Kernels in C: for bf16 on AVX-512, and for fp32 on processors that have only AVX2.

torch's own pass over memory once for each operator, set a matmul up anew for each shape and expert,
and reach a third of the processor's speed in attention. Without a compiler they are used instead.
"""

from collections.abc import Callable
from typing import Any

import torch

from launcher.devices.extensions import UnavailableError
from launcher.devices.kernels import Candidate
from launcher.devices.kernels.native import attention, matmuls, rows
from launcher.devices.kernels.native.library import BUILDS, functions
from launcher.devices.kernels.trial import try_kernel

# Each operation's name for users, and its kernel.
MULTIPLYING: dict[str, tuple[str, Callable[..., Any]]] = {
    "matmul": ("matmuls", matmuls.matmul),
    "add_matmul": ("weight gradients", matmuls.add_matmul),
    "grouped_matmul": ("grouped matmuls", matmuls.grouped_matmul),
    "add_grouped_matmul": ("grouped weight gradients", matmuls.add_grouped_matmul),
    "attention": ("attention", attention.attention),
    "packed_attention": ("attention, packed", attention.packed_attention),
    "window_attention": ("attention in windows", attention.variant_attention),
    "capped_attention": ("attention with soft caps", attention.variant_attention),
    "sink_attention": ("attention with sinks", attention.variant_attention),
}
KERNELS: dict[str, tuple[str, Callable[..., Any]]] = MULTIPLYING | {
    "rms_norm": ("RMSNorm", rows.rms_norm),
    "swiglu": ("SwiGLU", rows.swiglu),
    "geglu": ("GeGLU", rows.geglu),
    "rotate": ("rope", rows.rotate),
    "softmax_loss_": ("cross-entropy", rows.softmax_loss_),
}


def _why_torch_is_better(operation: str, dtype: torch.dtype) -> str | None:
    """Decided from the hardware, not by timing, so that a resumed run computes the same bits."""
    if dtype == torch.float32:
        is_at_its_best = torch.backends.cpu.get_cpu_capability() == "AVX2"
        return None if is_at_its_best else "it is for processors with AVX2 and no AVX-512"
    if operation in MULTIPLYING and torch.cpu._is_amx_tile_supported():
        return "torch multiplies on this processor's AMX units"
    return None


def _candidate(operation: str, own_dtype: torch.dtype) -> Candidate:
    (name, kernel), build = KERNELS[operation], BUILDS[own_dtype]

    def load(dtype: torch.dtype) -> Callable[..., Any]:
        if dtype != own_dtype:
            raise UnavailableError(f"it is for {build.precision}")
        if why := _why_torch_is_better(operation, dtype):
            raise UnavailableError(why)
        functions(dtype)
        # The test suite has not met this machine's compiler.
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            try_kernel(operation, kernel, torch.device("cpu"), dtype)
        return kernel

    return Candidate(operation, f"{build.instructions} {build.precision} {name}", load)


CANDIDATES = tuple(_candidate(operation, dtype) for dtype in BUILDS for operation in KERNELS)
