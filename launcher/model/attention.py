"""Self-attention: the projections and rope around the core."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from launcher.model.core_attention import CoreAttention, RowLayout
from launcher.model.transformer_config import kernels_of

__all__ = ["Attention", "CoreAttention", "RowLayout"]


class Attention(SelfAttention):
    """Megatron's self-attention, with rope's tables computed once for all layers."""

    def forward(self, hidden_states: Tensor, attention_mask: Any, **options: Any) -> Any:
        config, layout = self.config, options["packed_seq_params"]
        query, key, value, *gate = self.get_query_key_value_tensors(
            hidden_states, output_gate=config.attention_output_gate
        )
        skips_rope = config.no_rope_freq and config.no_rope_freq[self.layer_number - 1]
        is_sliding = getattr(self.core_attention, "window", None) is not None
        if (rope := layout.rope(is_sliding)) and not skips_rope:
            query = rotated(query, rope, config.rotary_interleaved)
            key = rotated(key, rope, config.rotary_interleaved)
            if not (gate or config.qk_layernorm or config.context_parallel_size > 1):
                # Nothing else keeps the QKV output for backward, but a view would hold all of it.
                value = value.contiguous()
        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        output = attend(
            query, key, value, None, attn_mask_type=self.attn_mask_type, packed_seq_params=layout
        )
        if gate:
            output = output * gate[0].sigmoid().flatten(2)
        return self.linear_proj(output)


def rotated(heads: Tensor, rope: tuple[Tensor, Tensor], is_interleaved: bool) -> Tensor:
    """Neighbouring pairs come out as two halves, which changes no score of a query and a key."""
    cos, sin = rope
    if is_interleaved:
        width = 2 * cos.shape[-1]
        heads = torch.cat([heads[..., :width:2], heads[..., 1:width:2], heads[..., width:]], dim=-1)
    return kernels_of(heads).rotate(heads, cos, sin)
