"""The blocks that the `model.*` keys give."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from launcher.families.blocks import AttentionBlock, Block, ExpertsBlock, MlpBlock, NormBlock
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
            is_zero_centered=bool(self.megatron.get("layernorm_zero_centered_gamma")),
        )

    def attention(self) -> AttentionBlock:
        model = self.model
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
        )

    def mlp(self, inner_size: int | None = None) -> MlpBlock:
        model = self.model
        return MlpBlock(
            model.hidden_size,
            inner_size or model.ffn_hidden_size,
            is_gated=model.activation == "swiglu",
            has_bias=model.bias,
            std=model.init_std,
            output_std=self.output_std,
        )

    def layer(self) -> dict[str, Block]:
        """Llama's layer, with experts in place of the MLP under `model.moe`."""
        mlp: Block = self.mlp()
        if (moe := self.model.moe) is not None:
            mlp = ExpertsBlock(self.mlp(moe.ffn_hidden_size), moe.num_experts, moe.top_k)
        return {
            "input_layernorm": self.norm(),
            "self_attention": self.attention(),
            "pre_mlp_layernorm": self.norm(),
            "mlp": mlp,
        }

    def unbuilt_settings(self, block: Block) -> list[str]:
        """The settings of a block that its builder would ignore, as ours read the config alone."""
        standard = (self.mlp(), *self.layer().values())
        built = next((each for each in standard if each.builder == block.builder), None)
        return [] if built is None else list(_differences(block, built))


def _differences(described: Block, built: Block) -> Iterator[str]:
    for name in (field.name for field in fields(built)):
        theirs, ours = getattr(described, name, None), getattr(built, name)
        if isinstance(theirs, Block) and isinstance(ours, Block):
            yield from (f"{name}.{each}" for each in _differences(theirs, ours))
        # First values are drawn from the description, so they need no builder.
        elif hasattr(described, name) and theirs != ours and name not in ("std", "output_std"):
            yield f"{name}={theirs}"
