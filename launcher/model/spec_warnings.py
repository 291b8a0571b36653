"""Names the keys that a user's `model.spec` takes away from the modules that compute them."""

from collections.abc import Iterator
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import nn

from launcher.families.blocks import AttentionBlock, ExpertsBlock
from launcher.families.description import Layer
from launcher.model.attention.core import CoreAttention
from launcher.model.attention.self_attention import Attention
from launcher.model.experts.mixture import Mixture
from launcher.model.experts.router import Router
from launcher.model.gpt import Gpt
from launcher.model.linear import fp8
from launcher.schema import Config

LINEAR_LAYERS = (ColumnParallelLinear, RowParallelLinear, nn.Linear)


def keys_left_to_spec(chunk: Gpt, config: Config) -> set[str]:
    """Those that Megatron's own modules, or a user's, would ignore unless they are told."""
    layers = config.description.all_layers
    return {
        key
        for number, module in chunk.numbered_layers()
        for key in _keys_left(module, layers[number], config)
    }


def _keys_left(module: Any, layer: Layer, config: Config) -> Iterator[str]:
    model, parts = config.model, list(module.modules())

    def lacks(kind: type) -> bool:
        return not any(isinstance(part, kind) for part in parts)

    if config.train.precision == "fp8" and any(
        isinstance(part, LINEAR_LAYERS) and not fp8.is_used_by(part.weight) for part in parts
    ):
        yield "train.precision=fp8"
    if isinstance(attention := layer.blocks.get("self_attention"), AttentionBlock):
        cores = [part for part in parts if isinstance(part, CoreAttention)]
        window, soft_cap = attention.core.window, attention.core.soft_cap
        if window and window < config.dataset.seq_length and not any(core.window for core in cores):
            yield "model.sliding_window"
        if soft_cap and not any(core.soft_cap for core in cores):
            yield "model.attention_soft_cap"
        if config.parallel.exchanges_heads and not cores:
            yield "parallel.context_algorithm"
        if lacks(Attention) and model.rope_theta and attention.rope is None:
            yield "model.rope_layers"
        if attention.query_growth and not any(getattr(part, "query_rope", None) for part in parts):
            yield "model.query_growth"
        if lacks(Attention) and model.sliding_rope_theta:
            yield "model.sliding_rope_theta"
        if (
            lacks(Attention)
            and model.rope_scaling
            and model.rope_scaling.type in ("yarn", "longrope")
        ):
            yield "model.rope_scaling.attention_factor"
    if isinstance(experts := layer.blocks.get("mlp"), ExpertsBlock):
        routers = [part for part in parts if isinstance(part, Router)]
        if not experts.routing.is_plain and all(router.choice.is_plain for router in routers):
            yield "model.moe's routing"
        if model.moe and model.moe.sample_loss_weight and (lacks(Router) or lacks(Mixture)):
            key = (
                "sequence_aux_loss_coeff" if model.moe.sequence_aux_loss_coeff else "aux_loss_over"
            )
            yield f"model.moe.{key}"
