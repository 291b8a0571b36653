"""The blocks that the `model.*` keys give."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from launcher.families.blocks import (
    AttentionBlock,
    AttentionCore,
    Block,
    DeltaNetBlock,
    ExpertsBlock,
    LatentAttentionBlock,
    MlpBlock,
    NormBlock,
    ProjectionBlock,
    Routing,
)
from launcher.options.model import ModelOptions, MoeOptions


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
        )

    def attention(self, layer_type: str = "full") -> Block:
        """What mixes the tokens in a layer of this type."""
        model = self.model
        if layer_type == "linear" and model.delta_net is not None:
            return DeltaNetBlock(
                model.hidden_size,
                **vars(model.delta_net),
                std=model.init_std,
                output_std=self.output_std,
            )
        window = model.sliding_window if layer_type == "sliding" else None
        core = AttentionCore(window, model.attention_soft_cap, model.attention_sinks)
        if (latent := model.latent_attention) is not None:
            sizes = model.hidden_size, model.num_heads, model.head_size
            stds = model.init_std, self.output_std
            return LatentAttentionBlock(*sizes, latent, self.norm(), *stds, core)
        return AttentionBlock(
            model.hidden_size,
            model.num_heads,
            model.num_query_groups,
            model.head_size,
            has_qkv_bias=model.qkv_bias,
            has_output_bias=model.bias,
            head_norm=self.norm(model.head_size) if model.qk_norm else None,
            has_rope=model.position_embedding == "rope",
            has_dropout=bool(model.attention_dropout),
            std=model.init_std,
            output_std=self.output_std,
            has_gate=model.attention_gate,
            core=core,
        )

    def mlp(self, inner_size: int | None = None) -> MlpBlock:
        model = self.model
        return MlpBlock(
            model.hidden_size,
            inner_size or model.ffn_hidden_size,
            is_gated=model.is_gated,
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
        )

    def layer(self, number: int) -> dict[str, Block]:
        """The layer with this number. With no further keys it is Llama's."""
        model, moe = self.model, self.model.moe
        blocks = {
            "input_layernorm": self.norm(),
            "self_attention": self.attention(model.layer_type(number)),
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
        return {
            "enorm": norm,
            "hnorm": norm,
            "eh_proj": projection,
            **inner,
            "final_layernorm": norm,
        }

    def unbuilt_settings(self, block: Block) -> list[str]:
        """The settings of a block that its builder would ignore, as it takes the config's."""
        standard = [self.norm(), self.attention(), self.mlp()]
        if self.model.moe is not None:
            standard.append(self.mixture(self.model.moe))
        built = next((each for each in standard if each.builder == block.builder), None)
        return [] if built is None else list(_differences(block, built))


def routing_of(moe: MoeOptions) -> Routing:
    return Routing(**{field.name: getattr(moe, field.name) for field in fields(Routing)})


def _differences(described: Block, built: Block) -> Iterator[str]:
    for name in built.follows_config:
        theirs, ours = getattr(described, name, None), getattr(built, name)
        if isinstance(theirs, Block) and isinstance(ours, Block):
            yield from (f"{name}.{each}" for each in _differences(theirs, ours))
        elif hasattr(described, name) and theirs != ours:
            yield f"{name}={theirs}"
