"""Megatron's spec for a described layer. It is the same on every device, and so are its names."""

from contextvars import ContextVar
from pkgutil import resolve_name
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from launcher.engine.release_differences import experts_spec, mlp_spec
from launcher.errors import UserError
from launcher.families.blocks import Block
from launcher.families.description import Layer
from launcher.model.attention import Attention, CoreAttention
from launcher.model.layers import FeedForward, Norm
from launcher.model.linear import ColumnLinear, RowLinear
from launcher.model.router import Router

# A user's `model.spec` is given the TransformerConfig alone, and calls `layer_spec` with it.
_layer_being_built: ContextVar[Layer | None] = ContextVar("layer", default=None)


def norm_spec(config: Any, block: Block | None = None) -> Any:
    return Norm


def attention_spec(config: Any, block: Block | None = None) -> Any:
    head_norm = Norm if config.qk_layernorm else IdentityOp
    submodules = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=CoreAttention,
        linear_proj=RowLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    return ModuleSpec(Attention, {"attn_mask_type": AttnMaskType.causal}, submodules)


def dense_mlp_spec(config: Any, block: Block | None = None) -> Any:
    return mlp_spec(FeedForward, MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear))


def mixture_spec(config: Any, block: Block | None = None) -> Any:
    return experts_spec(MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear), Router)


def layer_spec(config: Any) -> Any:
    """The spec of a layer, for a TransformerConfig. A `model.spec` function can start from it."""
    if (layer := _layer_being_built.get()) is not None:
        blocks = layer.blocks.items()
        slots = {slot: resolve_name(block.builder)(config, block) for slot, block in blocks}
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
