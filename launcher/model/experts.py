"""A layer's mixture of experts: Megatron's router and dispatcher, around our own experts."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor

from launcher.families.blocks import ExpertsBlock
from launcher.model.layers import FeedForward, own_activation
from launcher.model.linear import gradient_stand_in, replicated_parameter
from launcher.model.micro_batch import Samples
from launcher.model.transformer_config import kernels_of


class Mixture(MoELayer):
    """Adds the shared expert, and tells the router which sample each token belongs to."""

    def __init__(
        self, config: Any, block: ExpertsBlock | None = None, mlp: Any = None, **options: Any
    ) -> None:
        """`mlp` are the submodules of the shared expert."""
        super().__init__(config, **options)
        # Set before each pass, as Megatron's layer hands its MLP nothing but the padding.
        self.samples: Samples | None = None
        # Megatron's own recomputation would meet the samples of a later micro-batch.
        self.is_recomputed: bool = self.moe_layer_recompute  # type: ignore[has-type]
        self.moe_layer_recompute = False
        if block is not None and block.shared_inner_size is not None:
            self.use_shared_expert = True
            self.shared_experts = SharedExpert(
                config, mlp, block.shared_inner_size, block.has_shared_gate
            )

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        samples, megatrons_forward = self.samples, super().forward

        def mix(hidden: Tensor) -> Any:
            self.router.samples = samples
            return megatrons_forward(hidden, *arguments, **options)

        if self.is_recomputed and self.training:
            return tensor_parallel.checkpoint(mix, False, hidden_states)
        return mix(hidden_states)


class SharedExpert(FeedForward):
    """The MLP that every token passes through."""

    def __init__(self, config: Any, submodules: Any, inner_size: int, has_gate: bool) -> None:
        config = copy(config)
        config.ffn_hidden_size = inner_size
        super().__init__(config, submodules, ffn_hidden_size=inner_size)
        self.gate_weight = replicated_parameter(config, 1, config.hidden_size) if has_gate else None

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        output, bias = super().forward(hidden_states)
        if bias is not None:
            output = output + bias
        if self.gate_weight is None:
            return output
        return output * torch.nn.functional.linear(hidden_states, self.gate_weight).sigmoid()


class Experts(SequentialMLP):
    """This rank's experts. Each has its own weights, but all share one activation call."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for expert in self.local_experts:
            if (bias := expert.linear_fc2.bias) is not None:
                # Each tensor rank adds a share of it, so Megatron must sum their gradients.
                bias.sequence_parallel = self.config.sequence_parallel

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> Any:
        """`tokens` are in the order of their experts, and `weights` are the router's."""
        activation = own_activation(self.config)
        if activation is None:
            return super().forward(tokens, tokens_per_expert, weights)
        counts, weights = tokens_per_expert.tolist(), weights[:, None]
        if not tokens.is_cpu or tokens.dtype == torch.float32:
            return self._mix(tokens, counts, weights, activation), None
        # oneDNN compiles a matmul for each number of rows, which costs more than an expert's work.
        padded, places = _rounded_up(counts)
        tokens, weights = (
            each.new_zeros(sum(padded), each.shape[1]).index_copy_(0, places, each)
            for each in (tokens, weights)
        )
        return self._mix(tokens, padded, weights, activation).index_select(0, places), None

    def _mix(
        self,
        tokens: Tensor,
        counts: list[int],
        weights: Tensor,
        activation: Callable[[Tensor], Tensor],
    ) -> Tensor:
        if self.config.moe_apply_probs_on_input:
            tokens, weights = (tokens * weights).to(tokens.dtype), torch.ones_like(weights)
        inner, bias = _through([each.linear_fc1 for each in self.local_experts], tokens, counts)
        inner = activation(inner if bias is None else inner + bias)
        inner = (inner * weights).to(tokens.dtype)
        output, bias = _through([each.linear_fc2 for each in self.local_experts], inner, counts)
        if bias is not None:
            # The dispatcher sums the tensor ranks' outputs.
            output = output.addcmul(bias, (weights / self.tp_group.size()).to(bias.dtype))
        return output


def _rounded_up(counts: list[int]) -> tuple[list[int], Tensor]:
    """Counts of few different sizes, and where the tokens lie among rows of those counts."""
    steps = [1 << max(4, count.bit_length() - 4) for count in counts]
    added = [-count % step for count, step in zip(counts, steps, strict=True)]
    added_before = torch.tensor([0, *added[:-1]]).cumsum(0)
    places = torch.arange(sum(counts)) + added_before.repeat_interleave(torch.tensor(counts))
    return [count + more for count, more in zip(counts, added, strict=True)], places


def _through(
    layers: Sequence[Any], tokens: Tensor, counts: list[int]
) -> tuple[Tensor, Tensor | None]:
    """Each expert's tokens through its linear layer, and the bias for each token."""
    # Hooks add an adapter, or wait for weights that are being gathered.
    if any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers):
        parts = zip(layers, tokens.split(counts), strict=True)
        output = torch.cat([layer(part)[0] for layer, part in parts])
    else:
        output = _ExpertLinears.apply(tokens, counts, *(layer.weight for layer in layers))
    if layers[0].bias is None:
        return output, None
    biases = (layer.bias.expand(count, -1) for layer, count in zip(layers, counts, strict=True))
    return output, torch.cat(list(biases))


class _ExpertLinears(torch.autograd.Function):
    """One node of the graph for all experts, with gradients added straight into the buffers."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, counts: list[int], *weights: Tensor) -> Tensor:
        context.save_for_backward(tokens if weights[0].requires_grad else None)
        context.counts, context.weights = counts, weights
        return _matmuls(tokens, [weight.t() for weight in weights], counts)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,), counts, weights = context.saved_tensors, context.counts, context.weights
        upstream = upstream.contiguous()
        tokens_gradient = _matmuls(upstream, weights, counts)
        if tokens is None:
            return tokens_gradient, None, *[None] * len(weights)
        add_matmul = kernels_of(upstream).add_matmul
        parts = zip(weights, upstream.split(counts), tokens.split(counts), strict=True)
        for weight, gradients, inputs in parts:
            if len(inputs):
                add_matmul(weight.main_grad, gradients.t(), inputs)
        return tokens_gradient, None, *map(gradient_stand_in, weights)


def _matmuls(rows: Tensor, matrices: Sequence[Tensor], counts: list[int]) -> Tensor:
    matmul, output = kernels_of(rows).matmul, rows.new_empty(len(rows), matrices[0].shape[1])
    for part, matrix, result in zip(
        rows.split(counts), matrices, output.split(counts), strict=True
    ):
        if len(part):
            matmul(part, matrix, out=result)
    return output
