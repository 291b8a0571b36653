"""Self-attention: the projections and rope around the core."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from torch import Tensor

from launcher.families.blocks import AttentionBlock
from launcher.families.blocks.rope import Rope
from launcher.model.attention import RowLayout
from launcher.model.attention.normed_heads import NormedAndTurned
from launcher.model.block_config import config_for
from launcher.model.layers.norms import AllHeadsNorm, Norm
from launcher.model.transformer_config import kernels_of


@dataclass
class AttentionParts(SelfAttentionSubmodules):
    """The block travels here, so that a user's spec can put Megatron's class in place of ours."""

    block: AttentionBlock | None = None


class Attention(SelfAttention):
    """Megatron's self-attention, with its block's settings and rope."""

    # Without a block, it gets its layer's once that is built.
    rope: Rope | None = None
    # The queries', if theirs is another.
    query_rope: Rope | None = None

    def __init__(self, config: Any, submodules: Any, *arguments: Any, **options: Any) -> None:
        block = getattr(submodules, "block", None)
        super().__init__(config_for(config, block), submodules, *arguments, **options)
        self.block, self.q_norm, self.k_norm = block, None, None
        self.recomputes_core = self.checkpoint_core_attention
        if block is None:
            return
        self.rope = block.rope
        if block.query_growth:
            self.query_rope = block.query_rope
        if block.has_output_bias and not block.has_qkv_bias:  # Megatron builds both or neither
            self.linear_qkv.bias = None
        if (norm := block.all_heads_norm) is not None:
            self.q_norm = AllHeadsNorm(config, norm, block.num_heads * block.head_size)
            self.k_norm = AllHeadsNorm(config, norm, block.num_query_groups * block.head_size)
        # A tensor rank norms its own heads. Megatron sums the gradients in these two cases only.
        if not (config.qk_layernorm or config.sequence_parallel):
            for head_norm in self.q_layernorm, self.k_layernorm:
                if isinstance(head_norm, Norm):
                    head_norm.sums_gradients_over = self.pg_collection.tp

    def forward(self, hidden_states: Tensor, attention_mask: Any, **options: Any) -> Any:
        config, layout = self.config, options["packed_seq_params"]
        skips_rope = config.no_rope_freq and config.no_rope_freq[self.layer_number - 1]
        rope = None if self.rope is None or skips_rope else layout.ropes[self.rope]
        if torch.compiler.is_compiling() and rope is not None and self._fits_one_formula(rope):
            query, key, value, *gate = self._heads_by_one_formula(hidden_states, rope)
        else:
            query, key, value, *gate = self._turned_heads(hidden_states, layout, rope)
        recomputes = self.recomputes_core and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        output = attend(
            query, key, value, None, attn_mask_type=self.attn_mask_type, packed_seq_params=layout
        )
        if gate:
            output = output * gate[0].sigmoid().flatten(2)
        return self.linear_proj(output)

    def heads(self, hidden: Tensor, layout: RowLayout) -> tuple[Tensor, ...]:
        """The queries, keys, values and any gates, with each head's own norm."""
        return self.get_query_key_value_tensors(
            hidden, output_gate=self.config.attention_output_gate
        )

    def _turned_heads(
        self, hidden: Tensor, layout: RowLayout, rope: tuple[Tensor, Tensor] | None
    ) -> list[Tensor]:
        config = self.config
        query, key, value, *gate = self.heads(hidden, layout)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if rope is not None:
            of_queries = rope if self.query_rope is None else layout.ropes[self.query_rope]
            query = rotated(query, of_queries, config.rotary_interleaved)
            key = rotated(key, rope, config.rotary_interleaved)
            if not (gate or config.qk_layernorm or config.context_parallel_size > 1):
                # Nothing else keeps the QKV output for backward, but a view would hold all of it.
                value = value.contiguous()
        return [query, key, value, *gate]

    def _fits_one_formula(self, rope: tuple[Tensor, Tensor]) -> bool:
        """Whether `NormedAndTurned` computes what `_turned_heads` does."""
        config, norms = self.config, (self.q_layernorm, self.k_layernorm)
        return (
            type(self) is Attention
            and not (config.attention_output_gate or config.rotary_interleaved)
            and self.q_norm is None
            and self.query_rope is None
            and 2 * rope[0].shape[-1] == self.hidden_size_per_attention_head
            and all(type(norm) is Norm and norm.is_plain_rms_norm for norm in norms)
            and self.q_layernorm.epsilon == self.k_layernorm.epsilon
        )

    def _heads_by_one_formula(self, hidden: Tensor, rope: tuple[Tensor, Tensor]) -> list[Tensor]:
        by_group, _ = self.get_query_key_value_tensors(hidden, split_qkv=False)
        heads = by_group.unflatten(3, (-1, self.hidden_size_per_attention_head))
        gains = self.q_layernorm.gain(), self.k_layernorm.gain()
        query, key = NormedAndTurned.apply(heads, *gains, *rope, self.q_layernorm.epsilon)
        return [query, key, heads[..., -1, :]]


def rotated(heads: Tensor, rope: tuple[Tensor, Tensor], is_interleaved: bool) -> Tensor:
    """Neighbouring pairs come out as two halves, which changes no score of a query and a key."""
    cos, sin = rope
    if is_interleaved:
        width = 2 * cos.shape[-1]
        heads = torch.cat([heads[..., :width:2], heads[..., 1:width:2], heads[..., width:]], dim=-1)
    return kernels_of(heads).rotate(heads, cos, sin)
