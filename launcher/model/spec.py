"""Megatron's spec for a described layer. It is the same on every device, and so are its names."""

from contextvars import ContextVar
from dataclasses import fields
from functools import partial
from pkgutil import resolve_name
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from launcher.engine.release_differences import experts_spec, mlp_spec
from launcher.errors import UserError
from launcher.families.blocks import (
    AttentionBlock,
    Block,
    ExpertsBlock,
    LatentAttentionBlock,
    MlpBlock,
    NormBlock,
)
from launcher.families.blocks.projection import ProjectionBlock
from launcher.families.description import Layer
from launcher.model.attention.core import CoreAttention
from launcher.model.attention.latent import LatentAttention
from launcher.model.attention.self_attention import Attention, AttentionParts
from launcher.model.block_config import config_for
from launcher.model.experts.mixture import Mixture
from launcher.model.experts.router import Router
from launcher.model.layers.mlp import FeedForward, MlpParts
from launcher.model.layers.norms import NoNorm, Norm
from launcher.model.linear.parallel import ColumnLinear, ReplicatedLinear, RowLinear

# The other slots of a described layer are filled once it is built, in `layers.additions`.
MEGATRONS_SLOTS = {field.name for field in fields(TransformerLayerSubmodules)}
# A user's `model.spec` is given the TransformerConfig alone, and calls `layer_spec` with it.
_layer_being_built: ContextVar[Layer | None] = ContextVar("layer", default=None)


def norm_spec(config: Any, block: NormBlock | None = None) -> Any:
    return Norm if config_for(config, block) is config else ModuleSpec(Norm, {"block": block})


def _core_spec(config: Any, block: AttentionBlock | LatentAttentionBlock | None) -> Any:
    if block is None or not (block.core.window or block.core.soft_cap or block.core.has_sinks):
        return CoreAttention
    core, heads = block.core, block.num_heads // config.tensor_model_parallel_size
    return partial(
        CoreAttention, window=core.window, soft_cap=core.soft_cap, sink_heads=heads * core.has_sinks
    )


def attention_spec(config: Any, block: AttentionBlock | None = None) -> Any:
    head_norm = IdentityOp
    if config_for(config, block).qk_layernorm:
        head_norm = norm_spec(config, None if block is None else block.head_norm)
    parts = AttentionParts(
        linear_qkv=ColumnLinear,
        core_attention=_core_spec(config, block),
        linear_proj=RowLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
        block=block,
    )
    return ModuleSpec(Attention, {"attn_mask_type": AttnMaskType.causal}, parts)


def latent_attention_spec(config: Any, block: LatentAttentionBlock) -> Any:
    return ModuleSpec(LatentAttention, {"block": block, "core": _core_spec(config, block)})


def projection_spec(config: Any, block: ProjectionBlock) -> Any:
    return ModuleSpec(ReplicatedLinear, {"inputs": block.inputs, "outputs": block.outputs})


def dense_mlp_spec(config: Any, block: MlpBlock | None = None) -> Any:
    return mlp_spec(
        FeedForward, MlpParts(linear_fc1=ColumnLinear, linear_fc2=RowLinear, block=block)
    )


def mixture_spec(
    config: Any, block: ExpertsBlock | None = None, mixture: Any = Mixture, router: Any = Router
) -> Any:
    mlp = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
    router = partial(router, routing=None if block is None else block.routing)
    return experts_spec(mixture, SequentialMLP, mlp, router, block=block, mlp=mlp)


def block_spec(config: Any, block: Block) -> Any:
    return resolve_name(block.builder)(config, block)


def layer_spec(config: Any) -> Any:
    """The spec of a layer, for a TransformerConfig. A `model.spec` function can start from it."""
    if (layer := _layer_being_built.get()) is not None:
        blocks = ((slot, block) for slot, block in layer.blocks.items() if slot in MEGATRONS_SLOTS)
        slots = {slot: block_spec(config, block) for slot, block in blocks}
        if config.fp32_residual_connection:
            slots = dict.fromkeys(("input_layernorm", "pre_mlp_layernorm"), NoNorm) | slots
    else:
        slots = {
            "input_layernorm": norm_spec(config),
            "self_attention": attention_spec(config),
            "pre_mlp_layernorm": norm_spec(config),
            "mlp": mixture_spec(config) if config.num_moe_experts else dense_mlp_spec(config),
        }
    additions = dict.fromkeys(("self_attn_bda", "mlp_bda"), get_bias_dropout_add)
    return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**slots, **additions))


def user_function(reference: str, key: str) -> Any:
    """The function that "package.module:function" names. An error names `key`."""
    try:
        function = resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{key}: cannot load {reference}: {error}.") from error
    if not callable(function):
        raise UserError(f"{key}: {reference} is not a function.")
    return function


def chosen_layer_spec(reference: str | None, config: Any, layer: Layer) -> Any:
    """`reference` is `model.spec`. It is called once for each kind of layer."""
    build = layer_spec if reference is None else user_function(reference, "model.spec")
    before = _layer_being_built.set(layer)
    try:
        spec = build(config)
    finally:
        _layer_being_built.reset(before)
    if not isinstance(spec, ModuleSpec):
        raise UserError(f"model.spec: {reference} must return a ModuleSpec, not {spec!r:.60}.")
    return spec
