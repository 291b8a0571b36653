"""Gemma 4's attention, whose values may be its keys, and whose keys may be an earlier layer's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from launcher.families.blocks.gemma4 import SharingAttentionBlock
from launcher.model.attention import RowLayout
from launcher.model.attention.self_attention import Attention
from launcher.model.linear.parallel import ColumnLinear
from launcher.model.spec import attention_spec
from launcher.model.transformer_config import kernels_of


def sharing_attention_spec(config: Any, block: SharingAttentionBlock) -> Any:
    return replace(attention_spec(config, block), module=SharingAttention)


class SharingAttention(Attention):
    """Keys are handed on before rope, so that each layer turns them as it does its queries."""

    block: SharingAttentionBlock

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        block, config = self.block, self.config
        self.rows = block.fusion.rows
        self.epsilon = config.layernorm_epsilon
        self.keys_and_values = block.keys_and_values
        self.linear_qkv = ColumnLinear(
            block.hidden_size,
            block.num_query_groups * sum(self.rows),
            config=config,
            init_method=config.init_method,
            bias=block.has_qkv_bias,
            tp_group=self.pg_collection.tp,
        )
        if block.shares_keys:
            self.k_layernorm = None

    def heads(self, hidden: Tensor, layout: RowLayout) -> tuple[Tensor, ...]:
        size = self.block.head_size
        projected, _ = self.linear_qkv(hidden)
        query, *own = projected.unflatten(2, (-1, sum(self.rows))).split(self.rows, dim=3)
        query = self.q_layernorm(query.reshape(*query.shape[:2], -1, size))
        if self.k_layernorm is None:
            both = layout.handed[self.keys_and_values].to(query.dtype)
            by_head = both.reshape(*query.shape[:2], -1, 2 * size)
            return query, *(part.contiguous() for part in by_head.chunk(2, dim=3))
        key = self.k_layernorm(own[0])
        value = kernels_of(key).rms_norm(own[-1], key.new_ones(size), self.epsilon)
        if layout.wanted and self.keys_and_values in layout.wanted:
            layout.handed[self.keys_and_values] = torch.cat([key, value], dim=3)
        return query, key, value
