"""Rope's frequencies. Megatron's own ignore position ids and most scaling settings."""

import math

import torch
from torch import Tensor

from launcher.options.model import ModelOptions


def rope_frequencies(model: ModelOptions) -> Tensor:
    """Radians per position, for each pair of values that is turned."""
    if model.rope_fraction is None or model.rope_theta is None:
        raise ValueError("a model with learned positions has no rope")
    width = int(model.head_size * model.rope_fraction)
    frequencies = 1.0 / model.rope_theta ** (torch.arange(0, width, 2).float() / width)
    if (scaling := model.rope_scaling) is None:
        return frequencies
    stretched = frequencies / scaling.factor
    if scaling.type == "linear":
        return stretched
    # Llama 3 blends by how many turns a pair makes within the original context.
    turns = scaling.original_max_positions * frequencies / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    return torch.lerp(
        stretched, frequencies, ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    )
