"""A device's peak FLOP/s, of which MFU is the share that a run reaches."""

import time

import torch

from launcher.devices.kernels import kernels_for

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# In a matmul that takes this long, its launch no longer counts.
LONG_ENOUGH_SECONDS = 0.003


def peak_teraflops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet where we have it, else the best of a few large matmuls."""
    if device.type == "cuda" and dtype != torch.float32:
        for name, peak in PEAK_TERAFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return peak
    matmul, best = kernels_for(device, dtype).matmul, 0.0
    for size in (1024, 2048, 4096, 8192):
        matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), []
        for _ in range(5):
            started = time.perf_counter()
            matmul(matrix, matrix.t())[0, 0].item()
            seconds.append(time.perf_counter() - started)
        best = max(best, 2 * size**3 / min(seconds) / 1e12)
        if min(seconds) > LONG_ENOUGH_SECONDS:
            break
    return best
