"""The norm and the MLP of the layer spec."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from launcher.model import fp8
from launcher.model.linear import replicated_parameter
from launcher.model.transformer_config import ACTIVATIONS, kernels_of


def own_random_stream(is_sequence_parallel: bool) -> AbstractContextManager[Any]:
    """Inside it, each tensor rank draws other random numbers.

    Under sequence parallelism all layers already run in it. Entering it again there would make
    recomputation draw other numbers than forward did.
    """
    return nullcontext() if is_sequence_parallel else get_cuda_rng_tracker().fork()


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
        if bias is not None:
            inner = inner + bias
        activated = activation(inner)
        may_recompute = inner.is_cpu and inner.requires_grad and self.config.gated_linear_unit
        if not (may_recompute and self._keeps_activated()):
            return self.linear_fc2(activated)
        # On CPU this costs about 1% of a step, and frees a sixth of the activations.
        with _recomputing(activated, lambda: activation(inner)):
            return self.linear_fc2(activated)

    def _keeps_activated(self) -> bool:
        """Whether the second layer saves its input as it is, for its own weight's gradient."""
        weight = getattr(self.linear_fc2, "weight", None)
        return weight is not None and weight.requires_grad and not fp8.is_used_by(weight)


def _recomputing(tensor: Tensor, make: Callable[[], Tensor]) -> AbstractContextManager[Any]:
    """What saves `tensor` inside it keeps nothing, and gets the result of `make` in backward."""
    # Autograd keeps the hooks, so they must not hold the tensor.
    reference, version = weakref.ref(tensor), tensor._version

    def pack(saved: Tensor) -> Tensor | None:
        # A user's hook may have changed it in place.
        is_as_made = saved is reference() and saved._version == version
        return None if is_as_made else saved.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return make() if packed is None else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
