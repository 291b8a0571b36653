"""The three grouped matmuls of a stack of experts' weights, in FP8."""

from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.fp8 import add_grouped_matmul, grouped_matmul, quantised
from launcher.model.linear.fp8 import quantised_weight, transposed_weight
from launcher.model.linear.weight_gradient import WeightUse


class Fp8GroupedMatmul(torch.autograd.Function):
    """Each expert's rows @ its weight.T, with the weights' gradients added into the buffer.

    Gradients must be E4M3 here. A scale for each row, or each column, makes up for its short range.
    """

    @staticmethod
    def forward(context: Any, edge: Tensor, use: WeightUse, rows: Tensor, ends: Tensor) -> Tensor:
        context.use, context.ends, stack = use, ends, use.weight
        inputs = quantised(rows)
        context.save_for_backward(inputs.values if stack.requires_grad else None, inputs.scale)
        return grouped_matmul(*inputs, *quantised_weight(stack), ends)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        stack, ends, rows_gradient = context.use.weight, context.ends, None
        if context.needs_input_grad[2]:
            by_row = quantised(upstream, dim=1)
            rows_gradient = grouped_matmul(*by_row, *transposed_weight(stack), ends)
        if (total := context.use.destination()) is not None:
            add_grouped_matmul(total, *quantised(upstream, dim=0), *context.saved_tensors, ends)
        return context.use.finish(), None, rows_gradient, None
