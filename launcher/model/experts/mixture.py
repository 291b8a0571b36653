"""A layer's mixture of experts: Megatron's layer, around our router, dispatcher and experts."""

from copy import copy
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor, nn

from launcher.errors import UserError
from launcher.families.blocks import ExpertsBlock
from launcher.model.block_config import config_for
from launcher.model.experts.dispatcher import Dispatcher
from launcher.model.experts.grouped_linear import GroupedLinear
from launcher.model.experts.router import Router
from launcher.model.layers.mlp import FeedForward, own_activation
from launcher.model.linear.parallel import ColumnLinear, RowLinear, replicated_parameter
from launcher.options.finetune import LoraOptions


class Mixture(MoELayer):
    """Adds our dispatcher and the shared expert."""

    def __init__(
        self, config: Any, block: ExpertsBlock | None = None, mlp: Any = None, **options: Any
    ) -> None:
        """`mlp` are the submodules of the shared expert."""
        config = config_for(config, block)
        super().__init__(config, **options)
        megatrons = self.token_dispatcher  # type: ignore[has-type]
        drops_tokens = config.moe_expert_capacity_factor is not None
        is_plain = type(megatrons) is MoEAlltoAllTokenDispatcher and not self.shared_expert_overlap
        if is_plain and not drops_tokens:
            groups = options.get("pg_collection") or get_default_pg_collection()
            self.token_dispatcher = Dispatcher(
                self.num_local_experts, self.local_expert_indices, config, groups
            )
            self.token_dispatcher.chooses_top_k = type(self.router) is Router
        if block is not None and block.shared_inner_size is not None:
            self.use_shared_expert = True
            self.shared_experts = SharedExpert(
                config, mlp, block.shared_inner_size, block.has_shared_gate
            )

    @property
    def has_own_parts(self) -> bool:
        own = self.token_dispatcher, self.experts
        return isinstance(own[0], Dispatcher) and isinstance(own[1], GroupedExperts)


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


class GroupedExperts(nn.Module):
    """This rank's experts, as one grouped matmul for each of their linear layers."""

    def __init__(self, experts: SequentialMLP, lora: LoraOptions | None, dithers: bool) -> None:
        super().__init__()
        self.config, self.activation = experts.config, own_activation(experts.config)
        local = experts.local_experts
        self.linear_fc1 = GroupedLinear([each.linear_fc1 for each in local], lora, dithers)
        self.linear_fc2 = GroupedLinear([each.linear_fc2 for each in local], lora, dithers)

    def forward(self, rows: Tensor, rows_per_expert: Tensor, weights: Tensor) -> Any:
        """`rows` are in the order of their experts, and `weights` are the router's."""
        assert self.activation is not None
        ends = rows_per_expert.to(rows.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        weights = weights.to(rows.dtype)[:, None]
        if self.config.moe_apply_probs_on_input:
            return self.linear_fc2(
                self.activation(self.linear_fc1(rows * weights, ends)), ends
            ), None
        inner = self.activation(self.linear_fc1(rows, ends))
        return self.linear_fc2(inner * weights, ends, bias_weights=weights), None


def group_experts(chunk: nn.Module, lora: LoraOptions | None, dithers: bool) -> None:
    """Experts of a user's own making, or with an activation that only Megatron has, stay apart."""
    for mixture in [module for module in chunk.modules() if isinstance(module, Mixture)]:
        if _can_be_grouped(mixture.experts):
            mixture.experts = GroupedExperts(mixture.experts, lora, dithers)
        elif mixture.config.add_bias_linear and mixture.config.tensor_model_parallel_size > 1:
            raise UserError(
                "parallel.tensor: Megatron cannot split experts that have biases, and this "
                "model's activation or layers need Megatron's own experts. Use parallel.expert."
            )


def _can_be_grouped(experts: Any) -> bool:
    if type(experts) is not SequentialMLP or own_activation(experts.config) is None:
        return False
    first = [parameter.requires_grad for parameter in experts.local_experts[0].parameters()]
    return all(
        (type(expert.linear_fc1), type(expert.linear_fc2)) == (ColumnLinear, RowLinear)
        and [parameter.requires_grad for parameter in expert.parameters()] == first
        and not any(map(_has_a_users_hook, expert.modules()))
        for expert in experts.local_experts
    )


def _has_a_users_hook(module: nn.Module) -> bool:
    hooks = len(module._forward_pre_hooks) + len(module._forward_hooks)
    hooks += len(module._backward_pre_hooks) + len(module._backward_hooks)
    return hooks > hasattr(module, "lora_a")
