"""New weights. Each tensor is drawn whole and seeded by its name, so the layout changes nothing."""

import torch
import xxhash
from torch import Tensor

from launcher.families.tensors import Constant, LogOfUniform, Normal, TensorSpec, Uniform


def derived_seed(*parts: object) -> int:
    """A seed that depends on all the parts, and is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 2


def draw(tensor: TensorSpec, seed: int) -> Tensor:
    """The tensor's first values, in fp32 on the host."""
    values = torch.empty(tensor.shape, dtype=torch.float32)
    generator = torch.Generator().manual_seed(derived_seed(seed, tensor.name))
    match tensor.initialisation:
        case Constant(value):
            return values.fill_(value)
        case Uniform(bound):
            return values.uniform_(-bound, bound, generator=generator)
        case LogOfUniform(low, high):
            return values.uniform_(low, high, generator=generator).log_()
        case Normal(std):
            return values.normal_(0, std, generator=generator)
