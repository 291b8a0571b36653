"""Model FLOP/s, and their share of the device's peak (MFU)."""

import math
import time
from collections.abc import Mapping, Sequence

import torch

from launcher.devices.kernels import kernels_for
from launcher.schema import Config

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
# In a matmul that takes this long, its launch no longer counts.
LONG_ENOUGH_SECONDS = 0.003


def flops_per_token(config: Config, full_shapes: Mapping[str, Sequence[int]]) -> float:
    """Forward and backward, with causal attention over whole rows. Recomputing is not counted."""
    model = config.model
    assert model.num_layers and model.num_heads and model.head_size and config.dataset.seq_length
    flops = 6.0 * model.num_layers * model.num_heads * model.head_size * config.dataset.seq_length
    for name, shape in full_shapes.items():
        is_output = name == "embedding.word_embeddings.weight" and model.tie_embeddings
        if len(shape) == 2 and (is_output or not name.startswith("embedding.")):
            is_frozen = config.finetune.lora is not None and ".lora_" not in name
            moe = model.moe if ".experts." in name else None
            share = moe.top_k / moe.num_experts if moe else 1
            flops += (4 if is_frozen else 6) * math.prod(shape) * share
    return flops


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
