"""Rope's angles. Megatron's own ignore position ids and most scaling settings."""

import math

import torch
from torch import Tensor

from launcher.families.blocks.rope import Rope, yarn_temperature
from launcher.model.inputs.micro_batch import MicroBatch
from launcher.options.blocks import RopeScaling


class RopeAngles:
    """Computes the angles of one rope for a micro-batch, once for all layers that have it."""

    def __init__(self, rope: Rope, device: torch.device) -> None:
        width, theta, scaling = rope.width, rope.theta, rope.scaling
        self.scaling, self.growth = scaling, rope.growth
        # Radians per position, for each pair of values that is turned.
        plain = 1.0 / theta ** (torch.arange(0, width, 2).float() / width)
        if rope.turned_pairs is not None:
            plain[rope.turned_pairs :] = 0
        self.frequencies = _stretched(plain, theta, scaling).to(device)
        self.long_frequencies = None
        if scaling is not None and scaling.long_factors is not None:
            self.long_frequencies = (plain / torch.tensor(scaling.long_factors)).to(device)
        self.amplitude = _amplitude(scaling)

    def angles(self, batch: MicroBatch) -> Tensor:
        """[position, row, 1, pairs]"""
        frequencies, samples = self.frequencies, batch.samples
        if self.scaling and samples and self.long_frequencies is not None:
            # By sample, so that its neighbours in a batch do not change what it is to the model.
            is_long = samples.spans > self.scaling.original_max_positions
            by_token = is_long[samples.numbers][:, :, None, None]
            frequencies = torch.where(by_token, self.long_frequencies, frequencies)
        return batch.position_ids.t().contiguous()[:, :, None, None] * frequencies

    def tables(self, angles: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = angles.cos(), angles.sin()
        if self.growth and self.scaling:
            passed = position_ids.t()[:, :, None, None] // self.scaling.original_max_positions
            factor = 1 + self.growth * passed.float().log1p()
            cos, sin = cos * factor, sin * factor
        return (cos, sin) if self.amplitude == 1 else (cos * self.amplitude, sin * self.amplitude)


def _stretched(frequencies: Tensor, theta: float, scaling: RopeScaling | None) -> Tensor:
    if scaling is None:
        return frequencies
    if scaling.type == "longrope":
        return frequencies / torch.tensor(scaling.short_factors)
    slowed = frequencies / scaling.factor
    if scaling.type == "linear":
        return slowed
    if scaling.type == "yarn":
        return torch.lerp(frequencies, slowed, _yarn_ramp(len(frequencies), theta, scaling))
    # Llama 3 blends by how many turns a pair makes within the original context.
    turns = scaling.original_max_positions * frequencies / (2 * math.pi)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    return torch.lerp(slowed, frequencies, ((turns - scaling.low_freq_factor) / band).clamp(0, 1))


def _yarn_ramp(pairs: int, theta: float, scaling: RopeScaling) -> Tensor:
    """How far each pair is stretched, from 0 to 1."""

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(scaling.original_max_positions / (2 * math.pi * times), theta)

    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    # The published models bound it by the number of values, and not of pairs.
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((torch.arange(pairs) - first) / ((last - first) or 1e-3)).clamp(0, 1)


def _amplitude(scaling: RopeScaling | None) -> float:
    """YaRN and LongRoPE sharpen attention by lengthening what they turn."""
    if scaling is None or scaling.type not in ("yarn", "longrope"):
        return 1.0
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    factor = scaling.factor
    if scaling.type == "longrope":
        return math.sqrt(1 + math.log(max(factor, 1), scaling.original_max_positions))
    if scaling.mscale and scaling.mscale_all_dim:
        return yarn_temperature(factor, scaling.mscale) / yarn_temperature(
            factor, scaling.mscale_all_dim
        )
    return yarn_temperature(factor)
