"""Multi-head latent attention, under the names of Megatron's, which needs Transformer Engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from launcher.families.blocks import LatentAttentionBlock
from launcher.model.attention import RowLayout
from launcher.model.attention.self_attention import rotated
from launcher.model.block_config import config_for
from launcher.model.layers.norms import Norm
from launcher.model.linear.parallel import ColumnLinear, ReplicatedLinear, RowLinear
from launcher.model.transformer_config import recomputes_core


class LatentAttention(nn.Module):
    """All heads share the part of the key that rope turns."""

    def __init__(
        self, config: Any, block: LatentAttentionBlock, core: Callable[..., Any], **unused: Any
    ) -> None:
        super().__init__()
        config = config_for(config, block)
        self.config, self.block = config, block
        self.group = parallel_state.get_tensor_model_parallel_group()
        latent, hidden, heads = block.latent, block.hidden_size, block.num_heads
        plain = {"config": config, "init_method": config.init_method, "bias": False}
        up = partial(ColumnLinear, **plain)
        norm = partial(Norm, config_for(config, block.norm), eps=latent.norm_epsilon)
        if latent.query_rank is None:
            self.linear_q_proj = up(hidden, heads * block.head_size)
        else:
            self.linear_q_down_proj = ReplicatedLinear(config, hidden, latent.query_rank)
            self.q_layernorm = norm(latent.query_rank)
            self.linear_q_up_proj = up(latent.query_rank, heads * block.head_size)
        rank, value_size = latent.key_value_rank, latent.value_head_size
        self.linear_kv_down_proj = ReplicatedLinear(config, hidden, rank + latent.rope_head_size)
        self.kv_layernorm = norm(rank)
        self.linear_kv_up_proj = up(rank, heads * (block.plain_head_size + value_size))
        self.core_attention = core(config, softmax_scale=config.softmax_scale)
        self.linear_proj = RowLinear(
            heads * value_size, hidden, input_is_parallel=True, skip_bias_add=True, **plain
        )
        self.recomputes_core = recomputes_core(config)

    def forward(
        self, hidden: Tensor, attention_mask: Any, *, packed_seq_params: RowLayout, **unused: Any
    ) -> Any:
        plain_size, latent = self.block.plain_head_size, self.block.latent
        query, query_latent = self._queries(hidden)
        query = query.unflatten(2, (-1, self.block.head_size))
        plain_query, turned_query = query.split([plain_size, latent.rope_head_size], dim=3)
        plain_key, turned_key, value = self._keys_and_values(hidden)
        if self.block.rope is not None:
            rope = packed_seq_params.ropes[self.block.rope]
            turned_query = rotated(turned_query, rope, latent.rope_interleaved)
            turned_key = rotated(turned_key, rope, latent.rope_interleaved)
        query = torch.cat([plain_query, turned_query], dim=3)
        key = torch.cat([plain_key, turned_key.expand_as(turned_query)], dim=3)
        attend = self.core_for(hidden, query_latent, packed_seq_params)
        if self.recomputes_core and self.training:
            return self.linear_proj(tensor_parallel.checkpoint(attend, False, query, key, value))
        return self.linear_proj(attend(query, key, value))

    def core_for(
        self, hidden: Tensor, query_latent: Tensor, layout: RowLayout
    ) -> Callable[..., Tensor]:
        """From the queries, keys and values to the heads' output."""
        return partial(self.core_attention, attention_mask=None, packed_seq_params=layout)

    def _queries(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """With what they are made from."""
        if self.block.latent.query_rank is None:
            return self.linear_q_proj(hidden)[0], hidden
        narrow = self.q_layernorm(self.linear_q_down_proj(hidden)[0])
        return self.linear_q_up_proj(narrow)[0], narrow

    def _keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The keys' plain part, the one part that is still to be turned, and the values."""
        latent = self.block.latent
        compressed, _ = self.linear_kv_down_proj(hidden)
        narrow, shared_key = compressed.split([latent.key_value_rank, latent.rope_head_size], dim=2)
        wide, _ = self.linear_kv_up_proj(self.kv_layernorm(narrow.contiguous()))
        sizes = [self.block.plain_head_size, latent.value_head_size]
        plain_key, value = wide.unflatten(2, (-1, sum(sizes))).split(sizes, dim=3)
        # Each tensor rank uses it for its own heads, so backward adds their gradients up.
        to_all_heads = (
            tensor_parallel.gather_from_sequence_parallel_region
            if self.config.sequence_parallel
            else tensor_parallel.copy_to_tensor_model_parallel_region
        )
        return plain_key, to_all_heads(shared_key.contiguous(), group=self.group)[:, :, None], value
