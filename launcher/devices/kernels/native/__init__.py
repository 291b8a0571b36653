"""bf16 kernels in C, for processors with AVX-512's bf16 instructions.

torch's own round after each operator, set a matmul up anew for each shape, and reach a third of
the processor's speed in attention. Without a compiler they are used instead.
"""

from collections.abc import Callable
from typing import Any

import torch

from launcher.devices.extensions import UnavailableError
from launcher.devices.kernels import Candidate
from launcher.devices.kernels.native import attention, matmuls, rows
from launcher.devices.kernels.native.library import functions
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
KERNELS = MULTIPLYING | {
    "rms_norm": ("RMSNorm", rows.rms_norm),
    "swiglu": ("SwiGLU", rows.swiglu),
    "geglu": ("GeGLU", rows.geglu),
    "rotate": ("rope", rows.rotate),
    "softmax_loss_": ("cross-entropy", rows.softmax_loss_),
}


def _candidate(operation: str, name: str, kernel: Callable[..., Any]) -> Candidate:
    def load(dtype: torch.dtype) -> Callable[..., Any]:
        if dtype != torch.bfloat16:
            raise UnavailableError("it is for bf16")
        if operation in MULTIPLYING and torch.cpu._is_amx_tile_supported():
            raise UnavailableError("torch multiplies on this processor's AMX units")
        functions()
        # The test suite has not met this machine's compiler.
        try_kernel(operation, kernel, torch.device("cpu"), dtype)
        return kernel

    return Candidate(operation, f"AVX-512 bf16 {name}", load)


CANDIDATES = tuple(_candidate(operation, *kernel) for operation, kernel in KERNELS.items())
