"""Rope's gradient, for any device's kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import in_memory

# From the heads, cos and sin to the turned heads.
Turn = Callable[[Tensor, Tensor, Tensor], Tensor]


class Rotation(torch.autograd.Function):
    """A rotation's gradient is the upstream one turned back, so the heads are not kept."""

    @staticmethod
    def forward(
        context: Any, turn: Turn, turn_back: Turn, heads: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        context.turns_back, context.tables = (turn_back, turn), (cos, sin)
        return turn(heads.detach(), cos, sin)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = Rotation.apply(*context.turns_back, in_memory(upstream), *context.tables)
        return None, None, gradient, None, None
