"""The blocks that the `model.*` keys give."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from launcher.families.blocks.attention import AttentionBlock, AttentionCore
from launcher.families.blocks.base import Block
from launcher.families.blocks.delta_net import DeltaNetBlock
from launcher.families.blocks.experts import ExpertsBlock, Routing
from launcher.families.blocks.latent_attention import LatentAttentionBlock
from launcher.families.blocks.mlp import MlpBlock
from launcher.families.blocks.norm import NormBlock
from launcher.families.blocks.projection import ProjectionBlock
from launcher.families.blocks.rope import Rope, yarn_temperature
from launcher.families.blocks.sparse_attention import SparseAttentionBlock
from launcher.options.blocks import MoeOptions
from launcher.options.model import ModelOptions


@dataclass(frozen=True)
class StandardBlocks:
    """Makes each kind of block as the config has it. A family arranges them into layers."""

    model: ModelOptions
    megatron: Mapping[str, Any]

    @property
    def output_std(self) -> float:
        """Of weights that write to the residual stream. It falls with depth, as in GPT-2."""
        return self.model.init_std / math.sqrt(2 * self.model.num_layers)

    @property
    def embedding_std(self) -> float:
        own = self.megatron.get("embedding_init_method_std")
        return self.model.init_std if own is None else own

    def norm(self, width: int | None = None) -> NormBlock:
        return NormBlock(
            width or self.model.hidden_size,
            is_layer_norm=self.model.normalization == "layernorm",
            is_zero_centered=bool(
                self.model.norm_zero_centered or self.megatron.get("layernorm_zero_centered_gamma")
            ),
            epsilon=self.model.norm_epsilon,
        )

    def rope(self, layer_type: str = "full") -> Rope | None:
        model = self.model
        if model.rope_theta is None:
            return None
        if layer_type == "sliding" and model.sliding_rope_theta is not None:
            return Rope(model.rope_width, model.sliding_rope_theta)
        return Rope(model.rope_width, model.rope_theta, model.rope_scaling)

    @property
    def attention_scale(self) -> float | None:
        """What multiplies attention's scores. None: the usual 1 / sqrt(head size)."""
        model, scaling = self.model, self.model.rope_scaling
        scale = model.attention_scale
        if scale is None and model.mup is not None:
            scale = model.mup.base_head_size**0.5 / model.head_size
        if model.latent_attention is None or scaling is None or not scaling.mscale_all_dim:
            return scale
        plain = scale or model.head_size**-0.5
        return float(plain * yarn_temperature(scaling.factor, scaling.mscale_all_dim) ** 2)

    def attention(self, layer_type: str = "full", has_rope: bool = True) -> Block:
        """What mixes the tokens in a layer of this type."""
        model = self.model
        if layer_type == "linear" and model.delta_net is not None:
            return DeltaNetBlock(
                model.hidden_size,
                **vars(model.delta_net),
                std=model.init_std,
                output_std=self.output_std,
                norm_epsilon=model.norm_epsilon,
            )
        rope = self.rope(layer_type) if has_rope else None
        window = model.sliding_window if layer_type == "sliding" else None
        core = AttentionCore(
            window,
            model.attention_soft_cap,
            model.attention_sinks,
            self.attention_scale,
            model.attention_dropout,
        )
        if (latent := model.latent_attention) is not None:
            sizes = model.hidden_size, model.num_heads, model.head_size
            stds = model.init_std, self.output_std
            parts = (*sizes, latent, self.norm(), *stds, core, rope)
            if model.indexer is None:
                return LatentAttentionBlock(*parts)
            return SparseAttentionBlock(*parts, indexer=model.indexer)
        return AttentionBlock(
            model.hidden_size,
            model.num_heads,
            model.num_query_groups,
            model.head_size,
            has_qkv_bias=model.qkv_bias,
            has_output_bias=model.bias,
            head_norm=self.norm(model.head_size) if model.qk_norm else None,
            rope=rope,
            std=model.init_std,
            output_std=self.output_std,
            has_gate=model.attention_gate,
            core=core,
            query_growth=model.query_growth,
        )

    def mlp(self, inner_size: int | None = None) -> MlpBlock:
        model = self.model
        return MlpBlock(
            model.hidden_size,
            inner_size or model.ffn_hidden_size,
            activation=model.activation,
            activation_limit=model.activation_limit,
            has_bias=model.bias,
            std=model.init_std,
            output_std=self.output_std,
        )

    def mixture(self, moe: MoeOptions) -> ExpertsBlock:
        return ExpertsBlock(
            self.mlp(moe.ffn_hidden_size),
            moe.num_experts,
            moe.top_k,
            routing_of(moe),
            moe.shared_ffn_hidden_size,
            moe.shared_gate,
            moe.normalize_top_k,
        )

    def layer(self, number: int) -> dict[str, Block]:
        """The layer with this number. With no further keys it is Llama's."""
        model, moe = self.model, self.model.moe
        attention = self.attention(model.layer_type(number), model.has_rope(number))
        if (
            isinstance(attention, SparseAttentionBlock)
            and number in attention.indexer.shared_layers
        ):
            attention = replace(attention, shares_choice=True)
        blocks = {
            "input_layernorm": self.norm(),
            "self_attention": attention,
            "post_attention_layernorm": self.norm() if model.post_norms else None,
            "pre_mlp_layernorm": self.norm(),
            "mlp": self.mlp() if moe is None or number in moe.dense_layers else self.mixture(moe),
            "post_mlp_layernorm": self.norm() if model.post_norms else None,
        }
        return {slot: block for slot, block in blocks.items() if block is not None}

    def mtp_layer(self, inner: Mapping[str, Block]) -> dict[str, Block]:
        """A layer of multi-token prediction, around the blocks of an ordinary one."""
        hidden, norm = self.model.hidden_size, self.norm()
        projection = ProjectionBlock(2 * hidden, hidden, self.model.init_std)
        if isinstance(attention := inner.get("self_attention"), SparseAttentionBlock):
            inner = {**inner, "self_attention": replace(attention, shares_choice=False)}
        return {
            "enorm": norm,
            "hnorm": norm,
            "eh_proj": projection,
            **inner,
            "final_layernorm": norm,
        }


def routing_of(moe: MoeOptions) -> Routing:
    return Routing(**{field.name: getattr(moe, field.name) for field in fields(Routing)})
