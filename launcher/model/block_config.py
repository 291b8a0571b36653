"""Gives a module the settings of its own block, in the form that Megatron's modules read."""

from copy import copy
from typing import Any

from launcher.families.blocks import (
    AttentionBlock,
    Block,
    ExpertsBlock,
    LatentAttentionBlock,
    MlpBlock,
    NormBlock,
)
from launcher.families.blocks.attention import AttentionCore
from launcher.model.transformer_config import activation_fields


def config_for(config: Any, block: Block | None) -> Any:
    """The TransformerConfig with the block's settings.

    Where a block agrees with the model's keys the field is left alone, so that what a `megatron.*`
    key or a user's `model.spec` has made of it still holds.
    """
    of_model = getattr(config, "fields_from_keys", vars(config))
    own = {name: value for name, value in _fields(block).items() if value != of_model.get(name)}
    if not own:
        return config
    config = copy(config)
    vars(config).update(own, fields_from_keys=of_model | own)
    return config


def _core_fields(core: AttentionCore) -> dict[str, Any]:
    return {"softmax_scale": core.scale, "attention_dropout": core.dropout}


def _fields(block: Block | None) -> dict[str, Any]:
    match block:
        case NormBlock():
            return {
                "normalization": "LayerNorm" if block.is_layer_norm else "RMSNorm",
                "layernorm_epsilon": block.epsilon,
                "layernorm_zero_centered_gamma": block.is_zero_centered,
            }
        case AttentionBlock():
            return {
                "num_attention_heads": block.num_heads,
                "num_query_groups": block.num_query_groups,
                "kv_channels": block.head_size,
                "add_qkv_bias": block.has_qkv_bias,
                "add_bias_linear": block.has_output_bias,
                "qk_layernorm": block.head_norm is not None,
                "attention_output_gate": block.has_gate,
                **_core_fields(block.core),
            }
        case LatentAttentionBlock():
            return {"kv_channels": block.head_size, **_core_fields(block.core)}
        case MlpBlock():
            return {
                "ffn_hidden_size": block.inner_size,
                "add_bias_linear": block.has_bias,
                **activation_fields(block.activation, block.activation_limit),
            }
        case ExpertsBlock():
            expert = _fields(block.expert)
            return {
                "moe_ffn_hidden_size": expert.pop("ffn_hidden_size"),
                "moe_router_topk": block.top_k,
                "moe_router_pre_softmax": not block.normalizes_top_k,
                **expert,
            }
    return {}
