"""Megatron's parallel layers, with weight gradients added straight into the fp32 buffer."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.fp8 import fp8_kernels_for
from launcher.devices.kernels.fp8_values import Scaled
from launcher.devices.kernels.traced import closed_operator
from launcher.errors import UserError
from launcher.model.linear import fp8, nf4
from launcher.model.linear.weight_gradient import WeightUse, use_of
from launcher.model.transformer_config import kernels_of
from launcher.rules.fp8 import FP8_MULTIPLE


def _gather_positions(shard: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    # Collectives take FP8 only as bytes.
    sent = shard.contiguous().view(torch.uint8 if shard.dtype.itemsize == 1 else shard.dtype)
    whole = sent.new_empty(len(shard) * group.size(), *shard.shape[1:])
    work = dist.all_gather_into_tensor(whole, sent, group=group, async_op=async_op)
    return whole.view(shard.dtype), work


class _Matmuls:
    """A linear layer's three matmuls. A factor is a tensor with its scale, which only FP8 has."""

    @staticmethod
    def input_factor(hidden: Tensor, gathering_group: Any) -> tuple[Tensor, Any]:
        """The input as it is gathered, multiplied and kept."""
        return hidden, None

    @staticmethod
    def gradient_factor(upstream: Tensor) -> tuple[Tensor, Any]:
        return upstream, None

    @staticmethod
    def output(hidden: Scaled, weight: Tensor) -> Tensor:
        return kernels_of(weight).matmul(hidden.values, nf4.values_of(weight, hidden.values).t())

    @staticmethod
    def weight_factor(weight: Tensor) -> tuple[Tensor, Any]:
        """The weight as `input_gradient` takes it."""
        return weight, None

    @staticmethod
    def input_gradient(upstream: Scaled, weight: Scaled) -> Tensor:
        return kernels_of(weight.values).matmul(upstream.values, weight.values)

    @staticmethod
    def add_weight_gradient(total: Tensor, upstream: Scaled, hidden: Scaled) -> None:
        kernels_of(hidden.values).add_matmul(total, upstream.values.t(), hidden.values)


def _matmuls_for(weight: Tensor) -> Any:
    return fp8.Matmuls if fp8.is_used_by(weight) else _Matmuls


class _Linear(torch.autograd.Function):
    """hidden @ weight.T. `group` is the tensor ranks that share the input, if any do."""

    @staticmethod
    def forward(
        context: Any, edge: Tensor, use: WeightUse, hidden: Tensor, group: Any, is_shard: bool
    ) -> Tensor:
        weight, matmuls = use.weight, _matmuls_for(use.weight)
        hidden, scale = matmuls.input_factor(hidden, group if is_shard else None)
        context.save_for_backward(hidden if weight.requires_grad else None, scale)
        context.use, context.group, context.is_shard = use, group, is_shard
        if is_shard:
            hidden, _ = _gather_positions(hidden, group)
        output = matmuls.output(Scaled(hidden.flatten(0, -2), scale), weight)
        return not_a_view(output.view(*hidden.shape[:-1], len(weight)))

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, group, matmuls = context.use.weight, context.group, _matmuls_for(context.use.weight)
        factors = (
            *matmuls.gradient_factor(upstream.flatten(0, -2)),
            *context.saved_tensors,
            *matmuls.weight_factor(nf4.values_of(weight, upstream)),
        )
        total, rows = context.use.destination(), upstream.shape[1:-1]
        if torch.compiler.is_compiling() and group is not None:
            assert group is parallel_state.get_tensor_model_parallel_group()
            # Inductor fails on an argument that is written to, but None.
            total = upstream.new_empty(0) if total is None else total
            gradient = _shared_input_gradients(total, context.is_shard, weight.shape[1], *factors)
        else:
            gradient = _gradients(total, group, context.is_shard, *factors)
        positions = len(upstream) // (group.size() if context.is_shard else 1)
        return (
            context.use.finish(),
            None,
            gradient.view(positions, *rows, weight.shape[1]),
            None,
            None,
        )


def _gradients(total: Tensor | None, group: Any, is_shard: bool, *factors: Any) -> Tensor:
    """Adds the weight's to `total`, and gives the input's. Each collective overlaps a matmul."""
    upstream, (hidden, scale), weight = Scaled(*factors[:2]), factors[2:4], Scaled(*factors[4:])
    matmuls: Any = _Matmuls if weight.scale is None else fp8.Matmuls
    gathering = reducing = None
    if is_shard and total is not None:
        hidden, gathering = _gather_positions(hidden, group, async_op=True)
    gradient = matmuls.input_gradient(upstream, weight)
    if is_shard:
        whole, gradient = (
            gradient,
            gradient.new_empty(len(gradient) // group.size(), gradient.shape[1]),
        )
        reducing = dist.reduce_scatter_tensor(gradient, whole, group=group, async_op=True)
    elif group is not None:
        reducing = dist.all_reduce(gradient, group=group, async_op=True)
    if gathering is not None:
        gathering.wait()
    if total is not None and len(upstream.values):  # an expert can be sent no tokens
        matmuls.add_weight_gradient(total, upstream, Scaled(hidden.flatten(0, -2), scale))
    if reducing is not None:
        reducing.wait()
    return gradient


def _over_tensor_ranks(total: Tensor, is_shard: bool, width: int, *factors: Any) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return _gradients(total if total.numel() else None, group, is_shard, *factors)


def _empty_gradient(total: Any, is_shard: bool, width: int, upstream: Tensor, *rest: Any) -> Tensor:
    ranks = parallel_state.get_tensor_model_parallel_world_size() if is_shard else 1
    dtype = upstream.dtype if rest[0] is None else torch.bfloat16
    return upstream.new_empty(upstream.shape[0] // ranks, width, dtype=dtype)


# Left open, the compiler would keep the gathered input for backward, and wait for each collective.
_shared_input_gradients = closed_operator(
    "shared_input_gradients(Tensor(a!) total, bool is_shard, int width, Tensor upstream, "
    "Tensor? upstream_scale, Tensor? hidden, Tensor? hidden_scale, Tensor weight, "
    "Tensor? weight_scale) -> Tensor",
    _over_tensor_ranks,
    _empty_gradient,
)


def not_a_view(output: Tensor) -> Tensor:
    """Megatron changes outputs in place, which autograd forbids for a function's view."""
    return output.clone() if torch.compiler.is_compiling() else output.detach()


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
        output = use_of(weight).apply(_Linear, input, group, sequence_parallel)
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
        return use_of(self.weight).apply(_Linear, hidden, None, False), None


def use_fp8(model_chunk: nn.Module, device: torch.device) -> None:
    """For its linear layers. The embedding, the output layer and the routers are none of these."""
    # Now, so that no kernel's trial runs in the middle of a step.
    fp8_kernels_for(device)
    for name, layer in model_chunk.named_modules():
        if isinstance(layer, ColumnLinear | RowLinear | ReplicatedLinear):
            # The rules have seen to all but the layers that a user's spec adds.
            if any(width % FP8_MULTIPLE for width in layer.weight.shape):
                raise UserError(
                    f"train.precision: fp8 needs widths that are multiples of {FP8_MULTIPLE}, but "
                    f"{name} has {tuple(layer.weight.shape)} on each tensor rank; see model.spec"
                )
            fp8.mark(layer.weight)
