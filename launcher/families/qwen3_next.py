"""Qwen3-Next: the gated delta net in most layers, gated attention in the others, and experts."""

from dataclasses import replace

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.families.layer_lists import (
    count_in,
    layer_types_of,
    read_dense_layers,
    read_layer_types,
    write_dense_layers,
)
from launcher.families.llama import EXPERT_NAMES, LlamaLike
from launcher.families.mtp_names import under_mtp
from launcher.families.qwen2_moe import GATED_SHARED_EXPERT_NAMES
from launcher.families.registry import register_family
from launcher.families.stored import Mix, StoredAs
from launcher.families.tensors import Fusion, TensorSpec
from launcher.options.model import ModelOptions


class WithDeltaNet(LlamaLike):
    """What Qwen3-Next and Qwen3.5 have in common."""

    keys = {
        **LlamaLike.keys,
        "num_heads": ("num_attention_heads", 16),
        "head_size": ("head_dim", 256),
        "max_positions": ("max_position_embeddings", 32768),
        "rope_fraction": ("partial_rotary_factor", 0.25),
        "delta_net.num_key_heads": ("linear_num_key_heads", 16),
        "delta_net.num_value_heads": ("linear_num_value_heads", 32),
        "delta_net.key_head_size": ("linear_key_head_dim", 128),
        "delta_net.value_head_size": ("linear_value_head_dim", 128),
        "delta_net.conv_size": ("linear_conv_kernel_dim", 4),
    }
    fixed = {
        "normalization": "rmsnorm",
        "position_embedding": "rope",
        **dict.fromkeys(("norm_zero_centered", "qk_norm", "attention_gate"), True),
        **dict.fromkeys(("bias", "qkv_bias"), False),
    }
    translated = {"layer_types"}
    required = {"attention_bias": False}
    names_in_layer = {
        **LlamaLike.names_in_layer,
        "self_attention.conv1d": "linear_attn.conv1d",
        "self_attention.dt_bias": "linear_attn.dt_bias",
        "self_attention.A_log": "linear_attn.A_log",
        "self_attention.out_norm": "linear_attn.norm",
        "self_attention.out_proj": "linear_attn.out_proj",
    }

    def read_config(self, config: Json, shape: Json) -> Json:
        interval = count_in(config, "full_attention_interval", 4, least=1)
        types = read_layer_types(config, shape, "linear", lambda number: (number + 1) % interval)
        if "linear" not in types["layer_types"]:
            raise UserError("layer_types without a linear_attention layer is not supported")
        return types

    def write_config(self, model: ModelOptions) -> Json:
        return {"layer_types": layer_types_of(model)}

    def other_misfits(self, model: ModelOptions) -> list[str]:
        has_windows = "sliding" in model.layer_pattern
        return ["model.layer_types (needs only full and linear layers)"] if has_windows else []

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        stored, fusion = super().stored_as(tensor), tensor.fusion
        if fusion and tensor.name.endswith("in_proj.weight"):
            return replace(stored, mixes=self.projection_mixes(fusion))
        if fusion and tensor.name.endswith("linear_qkv.weight"):
            # In q_proj each query head is followed by its gate.
            queries, _, head_size, _ = fusion.rows
            heads = fusion.groups * queries // head_size
            return replace(stored, mixes=(Mix(2, heads), Mix(1), Mix(1)))
        return stored

    def projection_mixes(self, fusion: Fusion) -> tuple[Mix, ...]:
        """How their tensors hold the six matrices of the delta net's `in_proj`."""
        raise NotImplementedError


@register_family
class Qwen3Next(WithDeltaNet):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    mtp = under_mtp("num_nextn_predict_layers")
    keys = {
        **WithDeltaNet.keys,
        "num_layers": ("num_hidden_layers", 48),
        "hidden_size": ("hidden_size", 2048),
        "num_query_groups": ("num_key_value_heads", 2),
        "ffn_hidden_size": ("intermediate_size", 5632),
        "vocab_size": ("vocab_size", 151936),
    }
    expert_keys = {
        "num_experts": ("num_experts", 512),
        "top_k": ("num_experts_per_tok", 10),
        "ffn_hidden_size": ("moe_intermediate_size", 512),
        "shared_ffn_hidden_size": ("shared_expert_intermediate_size", 512),
        "normalize_top_k": ("norm_topk_prob", True),
        "aux_loss_coeff": ("router_aux_loss_coef", 0.001),
    }
    fixed = {**WithDeltaNet.fixed, "moe.shared_gate": True}
    translated = {"layer_types", "moe.dense_layers"}
    names_in_layer = {
        **WithDeltaNet.names_in_layer,
        **EXPERT_NAMES,
        **GATED_SHARED_EXPERT_NAMES,
        "self_attention.in_proj": ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
    }

    def read_config(self, config: Json, shape: Json) -> Json:
        return super().read_config(config, shape) | read_dense_layers(config, shape)

    def write_config(self, model: ModelOptions) -> Json:
        return super().write_config(model) | write_dense_layers(model)

    def projection_mixes(self, fusion: Fusion) -> tuple[Mix, ...]:
        """Both are grouped by key head."""
        return Mix(4, fusion.groups), Mix(2, fusion.groups)
