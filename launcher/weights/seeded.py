"""New weights. Each tensor is drawn whole and seeded by its name, so the layout changes nothing."""

import math
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from launcher.schema import Config

# They write to the residual stream, so their scale falls with depth, as in GPT-2 and Megatron.
RESIDUAL_WRITERS = ("linear_proj.weight", "linear_fc2.weight")
# The fields of the `megatron` section that are read here.
INIT_FIELDS = {"layernorm_zero_centered_gamma", "embedding_init_method_std"}


def derived_seed(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


def initial_weight(config: Config, name: str, shape: Sequence[int]) -> Tensor:
    values = torch.zeros(shape, dtype=torch.float32)
    generator = torch.Generator().manual_seed(derived_seed(config.train.seed, name))
    if name.endswith(("bias", "lora_b")):
        return values
    if name.endswith("layernorm.weight"):
        return values if config.megatron.get("layernorm_zero_centered_gamma") else values + 1
    if name.endswith("lora_a"):
        bound = shape[1] ** -0.5
        return values.uniform_(-bound, bound, generator=generator)
    deviation = config.model.init_std
    if name.endswith(RESIDUAL_WRITERS):
        deviation /= math.sqrt(2 * (config.model.num_layers or 1))
    elif name.startswith("embedding."):
        own_deviation = config.megatron.get("embedding_init_method_std")
        deviation = own_deviation if isinstance(own_deviation, int | float) else deviation
    return values.normal_(0, deviation, generator=generator)
