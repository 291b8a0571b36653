"""Describes a tensor that a user's `model.spec` has built, by Megatron's naming conventions."""

from collections.abc import Mapping
from typing import Any

from launcher.families.standard import StandardBlocks
from launcher.families.tensors import (
    Constant,
    Initialisation,
    Normal,
    Role,
    Split,
    TensorSpec,
    Uniform,
    is_adapter,
)
from launcher.options.model import ModelOptions

RESIDUAL_WRITERS = ("linear_proj.weight", "linear_fc2.weight")


def own_tensor(
    name: str,
    shape: tuple[int, ...],
    split: Split | None,
    model: ModelOptions,
    megatron: Mapping[str, Any],
) -> TensorSpec:
    """Its role and first values, which follow from the end of its name."""
    blocks = StandardBlocks(model, megatron)
    role = Role.MATRIX if len(shape) == 2 else Role.OTHER
    drawn: Initialisation = Normal(model.init_std)
    if name.endswith(RESIDUAL_WRITERS):
        drawn = Normal(blocks.output_std)
    elif name.endswith("bias"):
        drawn = Constant(0)
    elif name.endswith("layernorm.weight"):
        drawn = next(blocks.norm().tensors()).initialisation
    elif is_adapter(name):
        role, drawn = Role.ADAPTER, Uniform(shape[1] ** -0.5) if name[-1] == "a" else Constant(0)
    return TensorSpec(name, shape, role, drawn, split)
