"""The one layer spec. It is the same on every device, so parameter names never change."""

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
from launcher.model.attention import Attention, CoreAttention
from launcher.model.layers import FeedForward, Norm
from launcher.model.linear import ColumnLinear, RowLinear


def layer_spec(config: Any) -> Any:
    """The spec of a layer, for a TransformerConfig. A `model.spec` function can start from it."""
    head_norm = Norm if config.qk_layernorm else IdentityOp
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnLinear,
        core_attention=CoreAttention,
        linear_proj=RowLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)
    return ModuleSpec(
        module=TransformerLayer,
        submodules=TransformerLayerSubmodules(
            input_layernorm=Norm,
            self_attention=ModuleSpec(
                Attention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention
            ),
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=Norm,
            mlp=(experts_spec(mlp) if config.num_moe_experts else mlp_spec(FeedForward, mlp)),
            mlp_bda=get_bias_dropout_add,
        ),
    )


def user_function(reference: str, key: str) -> Any:
    try:
        function = resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise UserError(f"{key}: cannot load {reference}: {error}.") from error
    if not callable(function):
        raise UserError(f"{key}: {reference} is not a function.")
    return function


def chosen_layer_spec(reference: str | None, config: Any) -> Any:
    if reference is None:
        return layer_spec(config)
    spec = user_function(reference, "model.spec")(config)
    if not isinstance(spec, ModuleSpec):
        raise UserError(f"model.spec: {reference} must return a ModuleSpec, not {spec!r:.60}.")
    return spec
