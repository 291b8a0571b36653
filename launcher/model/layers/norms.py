"""RMSNorm and LayerNorm."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    set_tensor_model_parallel_attributes,
)
from torch import Tensor, nn

from launcher.devices.kernels.first_order import first_order
from launcher.families.blocks import NormBlock
from launcher.model.block_config import config_for
from launcher.model.linear.parallel import replicated_parameter
from launcher.model.linear.weight_gradient import accumulating
from launcher.model.transformer_config import kernels_of


class Norm(nn.Module):
    """RMSNorm or LayerNorm. Unlike Megatron's own, it allows sequence parallelism."""

    # The tensor ranks, if each norms other heads and nothing else sums their gradients.
    sums_gradients_over: Any = None

    def __init__(
        self,
        config: Any,
        hidden_size: int,
        eps: float = 1e-5,
        block: NormBlock | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        config = config_for(config, block)
        self.epsilon = eps if block is None else config.layernorm_epsilon
        self.is_zero_centered = config.layernorm_zero_centered_gamma
        self.weight = replicated_parameter(config, hidden_size)
        has_bias = config.normalization != "RMSNorm"
        self.bias = replicated_parameter(config, hidden_size) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.is_zero_centered else 1)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        weight, bias = self.gain(), self.bias
        if (group := self.sums_gradients_over) is not None:
            weight = copy_to_tensor_model_parallel_region(weight, group)
            bias = None if bias is None else copy_to_tensor_model_parallel_region(bias, group)
        hidden = hidden.to(weight.dtype)
        if bias is None:
            return kernels_of(weight).rms_norm(hidden, weight, self.epsilon)
        return torch.layer_norm(hidden, weight.shape, weight, bias, self.epsilon)

    @property
    def is_plain_rms_norm(self) -> bool:
        """Whether `gain()` and `epsilon` are all that there is to it."""
        has_hooks = self._forward_pre_hooks or self._forward_hooks
        return self.bias is None and self.sums_gradients_over is None and not has_hooks

    def gain(self) -> Tensor:
        weight = accumulating(self.weight)
        return weight + 1 if self.is_zero_centered else weight


class NoNorm(nn.Module):
    """Stands where a layer has no norm, and takes the stream to the weights' type as one would."""

    def __init__(self, config: Any, **unused: Any) -> None:
        super().__init__()
        self.dtype = config.params_dtype

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.to(self.dtype)


class AllHeadsNorm(Norm):
    """A norm of all heads as one vector of `width`. A tensor rank has some of them."""

    def __init__(self, config: Any, block: NormBlock, width: int) -> None:
        self.group, self.width = parallel_state.get_tensor_model_parallel_group(), width
        super().__init__(config, width // self.group.size(), block=block)
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = False
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)

    def forward(self, heads: Tensor) -> Tensor:
        """[position, row, head, value]"""
        values = heads.flatten(2)
        if self.group.size() == 1:
            return super().forward(values).view(heads.shape)
        if self.bias is not None:
            values = values - self._mean(values.sum(2, keepdim=True, dtype=torch.float32))
        length = torch.linalg.vector_norm(values, dim=2, keepdim=True, dtype=torch.float32)
        values = values * (self._mean(length.square()) + self.epsilon).rsqrt()
        values = values.to(heads.dtype) * self.gain()
        return (values if self.bias is None else values + self.bias).view(heads.shape)

    def _mean(self, own_sum: Tensor) -> Tensor:
        return _SumOverRanks.apply(own_sum, self.group) / self.width


def _summed(own: Tensor, group: Any) -> Tensor:
    total = own.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _SumOverRanks(torch.autograd.Function):
    """Every rank uses the sum for other heads, so backward sums over the ranks too.

    Megatron's sum changes its input in place, which the compiler refuses here.
    """

    @staticmethod
    def forward(context: Any, own: Tensor, group: Any) -> Tensor:
        context.group = group
        return _summed(own, group)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _summed(upstream, context.group), None
