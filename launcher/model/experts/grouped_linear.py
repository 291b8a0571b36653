"""The same linear layer of all of a rank's experts, as one stack of weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.devices.kernels import traced
from launcher.devices.kernels.first_order import first_order
from launcher.engine.stacks import stack_of
from launcher.model.experts.fp8 import Fp8GroupedMatmul
from launcher.model.layers.random_streams import announce_draw
from launcher.model.linear import fp8, nf4
from launcher.model.linear.dither import DITHER_SCALE, dither_for
from launcher.model.linear.parallel import RowLinear
from launcher.model.linear.weight_gradient import WeightUse, use_of
from launcher.options.finetune import LoraOptions


class GroupedLinear(nn.Module):
    """Takes over the parameters of `layers`, one layer for each expert."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(self, layers: Sequence[Any], lora: LoraOptions | None, dithers: bool) -> None:
        super().__init__()
        # A tuple, so that they are not submodules. The parameter table still lists them.
        self.layers, self.lora, self.dithers = tuple(layers), lora, dithers
        is_split = layers[0].config.sequence_parallel
        is_row = isinstance(layers[0], RowLinear)
        # The dispatcher sums the tensor ranks' outputs, so each adds a share of a whole bias.
        self.bias_share = 1 / layers[0].tp_group.size() if is_row else 1.0
        replicated = ("bias", "lora_b") if is_row else ("lora_a",)
        for name in ("weight", "bias", "lora_a", "lora_b"):
            parts = [getattr(layer, name, None) for layer in layers]
            stack = None if parts[0] is None else stack_of(parts)
            if stack is not None:
                # Makes Megatron sum a replica's gradient over the tensor ranks.
                vars(stack)["sequence_parallel"] = is_split and name in replicated
            self.register_parameter(name, stack)

    def forward(self, rows: Tensor, ends: Tensor, bias_weights: Tensor | None = None) -> Tensor:
        """`ends` bound each expert's rows. `bias_weights`, [row, 1], multiply the bias."""
        matmul = Fp8GroupedMatmul if fp8.is_used_by(self.weight) else _GroupedMatmul
        output = use_of(self.weight).apply(matmul, rows, ends)
        if self.bias is not None:
            if bias_weights is None:
                bias_weights = torch.ones_like(rows[:, :1])
            # As a matmul, because looking it up would sum its gradient in 16 bits and in any order.
            biases = use_of(self.bias).apply(_GroupedMatmul, bias_weights, ends)
            output = output.add(biases, alpha=self.bias_share)
        if self.lora is None or self.lora_a is None:
            return output
        if self.lora.dropout and self.training:
            announce_draw(rows.device)
            rows = functional.dropout(rows, self.lora.dropout)
        narrow = use_of(self.lora_a).apply(_GroupedMatmul, rows, ends)
        change = use_of(self.lora_b).apply(_GroupedMatmul, narrow, ends)
        scale = self.lora.alpha / self.lora.rank
        if self.dithers:
            change = change.add(dither_for(output), alpha=DITHER_SCALE / scale)
        return output.add(change, alpha=scale)


def _as_matrices(stack: Tensor) -> Tensor:
    return stack if stack.dim() == 3 else stack[:, :, None]


class _GroupedMatmul(torch.autograd.Function):
    """Each expert's rows @ its weight.T, with the weights' gradients added into the buffer."""

    @staticmethod
    def forward(context: Any, edge: Tensor, use: WeightUse, rows: Tensor, ends: Tensor) -> Tensor:
        context.use, context.ends, stack = use, ends, use.weight
        context.save_for_backward(rows if stack.requires_grad else None)
        return traced.grouped_matmul(rows, _as_matrices(nf4.values_of(stack, rows)).mT, ends)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), stack, ends = context.saved_tensors, context.use.weight, context.ends
        upstream, rows_gradient = upstream.contiguous(), None
        if context.needs_input_grad[2]:
            matrices = _as_matrices(nf4.values_of(stack, upstream))
            rows_gradient = traced.grouped_matmul(upstream, matrices, ends)
        if (total := context.use.destination()) is not None:
            traced.add_grouped_matmul(_as_matrices(total), upstream, rows, ends)
        return context.use.finish(), None, rows_gradient, None
