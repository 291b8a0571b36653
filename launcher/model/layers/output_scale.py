"""A fixed factor of a layer's output."""

from typing import Any

import torch
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from launcher.families.blocks.gemma4 import OutputScaleBlock
from launcher.model.attention import RowLayout


def output_scale_spec(config: Any, block: OutputScaleBlock) -> Any:
    return ModuleSpec(OutputScale)


class OutputScale(nn.Module):
    """The factor is a buffer, which the first weights fill."""

    factor: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.register_buffer("factor", torch.ones(1))

    def forward(self, hidden: Tensor, layout: RowLayout) -> Tensor:
        return hidden * self.factor.to(hidden.dtype)
