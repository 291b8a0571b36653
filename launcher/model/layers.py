"""The norm and the MLP of the layer spec."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from launcher.model.linear import replicated_parameter
from launcher.model.transformer_config import ACTIVATIONS, kernels_of


class Norm(nn.Module):
    """RMSNorm or LayerNorm. Unlike Megatron's own, it allows sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__()
        self.epsilon, self.is_zero_centered = eps, config.layernorm_zero_centered_gamma
        self.weight = replicated_parameter(config, hidden_size)
        has_bias = config.normalization != "RMSNorm"
        self.bias = replicated_parameter(config, hidden_size) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.is_zero_centered else 1)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight + 1 if self.is_zero_centered else self.weight
        hidden = hidden.to(weight.dtype)
        if self.bias is None:
            return kernels_of(weight).rms_norm(hidden, weight, self.epsilon)
        return torch.layer_norm(hidden, weight.shape, weight, self.bias, self.epsilon)


def own_activation(config: Any) -> Callable[[Tensor], Tensor] | None:
    """From the first layer's output to the second's input. None: only Megatron's MLP has it."""
    function, limit = config.activation_func, config.activation_func_clamp_value
    if config.bias_activation_fusion or getattr(config, "activation_func_tanh_clamp_scale", None):
        return None
    if not config.gated_linear_unit:
        return function
    if function is ACTIVATIONS["clamped_swiglu"]:
        return lambda inner: kernels_of(inner).clamped_swiglu(inner, limit)
    if config.glu_linear_offset or limit is not None:
        return None
    if function is ACTIVATIONS["geglu"]:
        return lambda inner: kernels_of(inner).geglu(inner)
    if function is ACTIVATIONS["swiglu"]:
        return lambda inner: kernels_of(inner).swiglu(inner)
    return None


class FeedForward(MLP):
    """Megatron's MLP, with the device's kernel for the activation."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        if (activation := own_activation(self.config)) is None:
            return super().forward(hidden_states, *arguments, **options)
        inner, bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(activation(inner if bias is None else inner + bias))
