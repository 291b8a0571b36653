"""Self-attention: the projections and rope around the core."""

from typing import Any

from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from launcher.model.core_attention import CoreAttention, RowLayout
from launcher.model.transformer_config import kernels_of

__all__ = ["Attention", "CoreAttention", "RowLayout"]


class Attention(SelfAttention):
    """Megatron's self-attention, with rope's tables computed once for all layers."""

    def forward(self, hidden_states: Tensor, attention_mask: Any, **options: Any) -> Any:
        config, layout = self.config, options["packed_seq_params"]
        if config.rotary_interleaved or config.no_rope_freq or config.attention_output_gate:
            return super().forward(hidden_states, attention_mask, **options)
        query, key, value = self.get_query_key_value_tensors(hidden_states)
        if layout.cos is not None:
            rotate = kernels_of(query).rotate
            query, key = rotate(query, layout.cos, layout.sin), rotate(key, layout.cos, layout.sin)
        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        output = attend(
            query, key, value, None, attn_mask_type=self.attn_mask_type, packed_seq_params=layout
        )
        return self.linear_proj(output)
