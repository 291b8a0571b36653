"""Rope's gradient, for any device's kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import first_order

# From the heads, cos and sin to the turned heads.
Turn = Callable[[Tensor, Tensor, Tensor], Tensor]


class Rotation(torch.autograd.Function):
    """A rotation's gradient is the upstream one turned back, so the heads are not kept."""

    @staticmethod
    def forward(
        context: Any, turn: Turn, turn_back: Turn, heads: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        context.turn_back, context.tables = turn_back, (cos, sin)
        return turn(heads.detach(), cos, sin)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, context.turn_back(upstream, *context.tables), None, None
