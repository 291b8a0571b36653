"""A device's peak FLOP/s, of which MFU is the share that a run reaches."""

import time
from collections.abc import Callable
from functools import partial

import torch

from launcher.devices.kernels import fp8, kernels_for
from launcher.devices.precision import compute_dtype
from launcher.planning.accelerators import accelerator_of

# In a matmul that takes this long, its launch no longer counts.
LONG_ENOUGH_SECONDS = 0.003


def peak_teraflops(device: torch.device, precision: str) -> float:
    """From the data sheet where we have it, else the best of a few large matmuls."""
    is_listed = device.type == "cuda" and compute_dtype(precision, device) != torch.float32
    if is_listed and (accelerator := accelerator_of(torch.cuda.get_device_name(device))):
        return accelerator.peak_teraflops(precision)
    best = 0.0
    for size in (1024, 2048, 4096, 8192):
        multiply, seconds = _square_matmul(size, device, precision), []
        for _ in range(5):
            started = time.perf_counter()
            multiply()[0, 0].item()
            seconds.append(time.perf_counter() - started)
        best = max(best, 2 * size**3 / min(seconds) / 1e12)
        if min(seconds) > LONG_ENOUGH_SECONDS:
            break
    return best


def _square_matmul(size: int, device: torch.device, precision: str) -> Callable[[], torch.Tensor]:
    dtype = compute_dtype(precision, device)
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    if precision == "fp8":
        factor = fp8.quantised(matrix)
        return partial(fp8.matmul, factor, factor, is_forward=True)
    return partial(kernels_for(device, dtype).matmul, matrix, matrix.t())
