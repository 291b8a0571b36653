"""Base weights as `finetune.lora.base_precision=nf4` holds them.

The merged weights of such a run lie on nf4's levels, but for the adapters' small changes. Rounding
them to the nearest level would take those changes back, so they are rounded as in `rounding.py`.
"""

import math

import torch
from torch import Tensor

from launcher.devices.kernels.nf4 import dequantised, in_blocks, levels, quantised
from launcher.weights.rounding import (
    BLOCK_ELEMENTS,
    SAMPLE_ELEMENTS,
    SCATTER,
    STANDARD_DEVIATIONS,
)
from launcher.weights.seeded import derived_seed

# In gaps between two levels. Weights that were never quantised are 0.25 from the nearest.
CROWDED_DISTANCE = 0.23


def through_nf4(values: Tensor) -> Tensor:
    """Quantised and back, in fp32."""
    return dequantised(*quantised(values), values.shape[-1], torch.empty(0))


def keeping_small_changes(values: Tensor, name: str) -> Tensor:
    """A whole matrix, ready to be quantised. It stays as it is if that does no harm."""
    values = values.float()
    if not _crowds_around_levels(values[:: values.numel() // SAMPLE_ELEMENTS + 1]):
        return values
    generator, table, rounded = torch.Generator(), levels(), []
    generator.manual_seed(derived_seed("nf4", name))
    for rows in values.split(math.ceil(BLOCK_ELEMENTS / values.shape[1])):
        scales, below, share = _place(rows)
        goes_up = torch.rand(share.shape, generator=generator) < share
        rounded.append((table[below + goes_up] * scales).flatten(1)[:, : values.shape[1]])
    return torch.cat(rounded)


def _crowds_around_levels(rows: Tensor) -> bool:
    # An unchanged nf4 model, even one stored in bf16, must get its own levels back.
    if torch.allclose(through_nf4(rows), rows, rtol=torch.finfo(torch.bfloat16).eps, atol=0):
        return False
    _, below, share = _place(rows)
    # Any block has a value at 1, and one with an outlier has all its others near 0.
    nearest = levels()[below + (share > 0.5)].abs()
    distances = torch.minimum(share, 1 - share)[(nearest > 0) & (nearest < 1)]
    margin = STANDARD_DEVIATIONS * SCATTER / math.sqrt(len(distances) + 1)
    return bool(distances.mean() < CROWDED_DISTANCE - margin)


def _place(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By block: its scale, each value's next lower level, and its way from that to the next."""
    blocks, table = in_blocks(rows), levels()
    scales = blocks.abs().amax(-1, keepdim=True)
    scaled = blocks / scales.clamp_min(torch.finfo(torch.float32).tiny)
    below = torch.bucketize(scaled, table[1:-1])
    return scales, below, (scaled - table[below]) / table.diff()[below]
