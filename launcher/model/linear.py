"""Megatron's parallel layers, with weight gradients added straight into the fp32 buffer."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from launcher.model.transformer_config import kernels_of


def gradient_stand_in(weight: Any) -> Tensor | None:
    """What autograd gets for a weight whose gradient is already in `main_grad`."""
    if not getattr(weight, "reduces_during_backward", False):
        return None
    # Megatron's hook insists on a gradient before it counts the weight as ready.
    if getattr(weight, "zero_out_wgrad", False):
        return torch.zeros_like(weight)
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)


def _gather_positions(shard: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    whole = shard.new_empty(len(shard) * group.size(), *shard.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, shard.contiguous(), group, async_op)


class _Linear(torch.autograd.Function):
    """hidden @ weight.T. `group` is the tensor ranks that share the input, if any do."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, group: Any, is_shard: bool) -> Tensor:
        context.save_for_backward(hidden if weight.requires_grad else None)
        context.weight, context.group, context.is_shard = weight, group, is_shard
        if is_shard:
            hidden, _ = _gather_positions(hidden, group)
        output = kernels_of(weight).matmul(hidden.flatten(0, -2), weight.t())
        # Not a view, which Megatron could not change in place.
        return torch.ops.aten._unsafe_view(output, (*hidden.shape[:-1], len(weight)))

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), weight, group = context.saved_tensors, context.weight, context.group
        kernels, gathering, reducing = kernels_of(weight), None, None
        if context.is_shard and hidden is not None:
            hidden, gathering = _gather_positions(hidden, group, async_op=True)
        shape, upstream = (*upstream.shape[:-1], weight.shape[1]), upstream.flatten(0, -2)
        hidden_gradient = kernels.matmul(upstream, weight).view(shape)
        if context.is_shard:
            whole = hidden_gradient
            hidden_gradient = whole.new_empty(len(whole) // group.size(), *shape[1:])
            reducing = dist.reduce_scatter_tensor(
                hidden_gradient, whole, group=group, async_op=True
            )
        elif group is not None:
            reducing = dist.all_reduce(hidden_gradient, group=group, async_op=True)
        if gathering is not None:
            gathering.wait()
        weight_gradient = None
        if hidden is not None:
            if len(upstream):  # an expert can be sent no tokens
                kernels.add_matmul(weight.main_grad, upstream.t(), hidden.flatten(0, -2))
            weight_gradient = gradient_stand_in(weight)
        if reducing is not None:
            reducing.wait()
        return hidden_gradient, weight_gradient, None, None


class _AccumulatesInPlace:
    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any,
        **unused: Any,
    ) -> Tensor:
        group = tp_group if allreduce_dgrad or sequence_parallel else None
        output: Tensor = _Linear.apply(input, weight, group, sequence_parallel)
        return output if bias is None else output + bias


class ColumnLinear(_AccumulatesInPlace, tensor_parallel.ColumnParallelLinear):
    """A linear layer whose outputs are split over the tensor ranks."""


class RowLinear(_AccumulatesInPlace, tensor_parallel.RowParallelLinear):
    """A linear layer whose inputs are split over the tensor ranks."""


def replicated_parameter(config: Any, *shape: int) -> nn.Parameter:
    """One that every tensor rank holds whole, and applies to its share of the residual stream."""
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
    # Makes Megatron sum its gradient over the tensor ranks.
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter


class ReplicatedLinear(nn.Module):
    """A linear layer that is not split. Like Megatron's, it returns its output and a bias."""

    tp_group = None

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return _Linear.apply(hidden, self.weight, None, False), None
