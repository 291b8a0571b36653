"""The router of a layer with experts."""

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor


class Router(TopKRouter):
    """Megatron's router, with no noise in evaluation and a z-loss that no layout changes."""

    def apply_input_jitter(self, hidden: Tensor) -> Tensor:
        if self.training and self.config.moe_input_jitter_eps:
            return super().apply_input_jitter(hidden)
        return hidden

    def apply_z_loss(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Megatron averages the ranks' means, though padding leaves them unequal token counts."""
        weight = self.config.moe_z_loss_coeff
        if not (weight and self.training and torch.is_grad_enabled()):
            return logits
        if padding_mask is None or self.tp_cp_group.size() == 1:
            return super().apply_z_loss(logits, padding_mask=padding_mask)
        is_real = ~padding_mask
        tokens = is_real.sum(dtype=torch.float32)
        dist.all_reduce(tokens, group=self.tp_cp_group)
        own_sum = (torch.logsumexp(logits, dim=-1).square() * is_real).sum()
        return MoEAuxLossAutoScaler.apply(logits, own_sum / tokens.clamp(min=1) * weight)
