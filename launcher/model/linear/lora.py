"""Low-rank adapters on Megatron's parallel linear layers.

An adapter is two parameters and a forward hook on the layer itself, so the base weights keep their
names. Under tensor parallelism the factor on the split side is split like the weight and the other
is a replica; only the narrow product between them crosses ranks.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn
from torch.nn import functional

from launcher.devices.kernels.first_order import first_order
from launcher.errors import UserError
from launcher.families.stored import parts_of_rows, with_a_column_for_each_part
from launcher.families.tensors import TensorSpec
from launcher.model.layers.random_streams import announce_draw, own_random_stream
from launcher.model.linear.dither import DITHER_SCALE, dither_for
from launcher.model.linear.parallel import ReplicatedLinear
from launcher.model.linear.weight_gradient import accumulating
from launcher.options.finetune import LoraOptions


def add_adapters(
    model_chunk: nn.Module,
    options: LoraOptions,
    is_target: Callable[[str], bool],
    dithers: bool,
    weight_of: Callable[[str], TensorSpec | None] = lambda layer_name: None,
) -> None:
    """Freeze the chunk and give each target layer `lora_a` and `lora_b`, not yet initialised."""
    model_chunk.requires_grad_(False)
    for name, layer in model_chunk.named_modules():
        if not is_target(name):
            continue
        if not isinstance(layer, ColumnParallelLinear | RowParallelLinear | ReplicatedLinear):
            raise UserError(
                f"finetune.lora.targets: {name} is a {type(layer).__name__}. Adapters need "
                "Megatron's ColumnParallelLinear or RowParallelLinear there; see model.spec"
            )
        (rows, columns), width = layer.weight.shape, options.rank
        if (weight := weight_of(name)) is not None and weight.lora_parts:
            parts = _own_rows(parts_of_rows(weight), weight, layer.tp_group).to(layer.weight)
            layer.register_buffer("lora_parts", parts, persistent=False)
            width *= parts.shape[1]
        for factor, shape in ("lora_a", (width, columns)), ("lora_b", (rows, options.rank)):
            parameter = nn.Parameter(layer.weight.new_zeros(shape))
            # They tell Megatron over which ranks to sum the gradient.
            for mark, usual in ("allreduce", True), ("sequence_parallel", False):
                vars(parameter)[mark] = getattr(layer.weight, mark, usual)
            layer.register_parameter(factor, parameter)
        layer.register_forward_hook(partial(with_adapter_output, options, dithers))


def _own_rows(whole: Tensor, weight: TensorSpec, group: Any) -> Tensor:
    """Those that this tensor rank has of a weight which is split by rows."""
    assert weight.split is not None
    return whole.unflatten(0, (weight.split.sections, group.size(), -1))[:, group.rank()].flatten(
        0, 1
    )


def prepare_for_recomputation(model_chunk: Any) -> None:
    """A recomputed layer gets no backward pass unless its input asks for one."""
    if hasattr(model_chunk, "embedding"):
        model_chunk.embedding.register_forward_hook(_require_gradient)


def _require_gradient(embedding: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return (
        output if output.requires_grad else output.detach().requires_grad_(torch.is_grad_enabled())
    )


class _SumGradient(torch.autograd.Function):
    """The identity, for a replica of which each rank sees only a part of the gradient."""

    @staticmethod
    def forward(context: Any, replica: Tensor, group: Any) -> Tensor:
        context.group = group
        return replica.view_as(replica)

    @staticmethod
    @first_order
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(gradient, group=context.group)
        return gradient, None


def with_adapter_output(
    options: LoraOptions,
    dithers: bool,
    layer: Any,
    inputs: tuple[Tensor, ...],
    outputs: tuple[Tensor, Any],
) -> tuple[Tensor, Any]:
    (hidden, *_), (output, bias) = inputs, outputs
    down, up, group = accumulating(layer.lora_a), accumulating(layer.lora_b), layer.tp_group
    is_column = isinstance(layer, ColumnParallelLinear)
    is_split = group is not None and group.size() > 1
    # An expert leaves all communication to the token dispatcher, so each rank has partial sums.
    is_partial = is_split and (layer.is_expert or layer.sequence_parallel)
    if is_partial and is_column:
        down = _SumGradient.apply(down, group)
    elif is_partial:
        up = _SumGradient.apply(up, group)

    if options.dropout and layer.training:
        # Ranks with the same input must drop the same elements; others draw their own.
        own_draw = is_partial or (is_split and not is_column)
        with own_random_stream(layer.config.sequence_parallel) if own_draw else nullcontext():
            announce_draw(hidden.device)
            hidden = functional.dropout(hidden, options.dropout)
    narrow = functional.linear(hidden, down)
    if is_split and not layer.is_expert:
        narrow = _exchange(narrow, group, is_column, layer.sequence_parallel)
    if (parts := getattr(layer, "lora_parts", None)) is not None:
        up = with_a_column_for_each_part(up, parts)
    rows, factors = output.flatten(0, -2), (narrow.flatten(0, -2), up.t())
    scale = options.alpha / options.rank
    if dithers:
        total = dither_for(rows).addmm_(*factors, beta=DITHER_SCALE, alpha=scale).add_(rows)
    else:
        total = torch.addmm(rows, *factors, alpha=scale)
    return total.view(output.shape), bias


def _exchange(narrow: Tensor, group: Any, is_column: bool, sequence_parallel: bool) -> Tensor:
    """What the layer does to its input (column) or output (row), at the adapter's width."""
    if is_column and sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(narrow, group=group)
    if is_column:
        return _SumGradient.apply(narrow, group)
    if sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=group)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=group)
