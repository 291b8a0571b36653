"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from dataclasses import replace

from launcher.families.family import Json
from launcher.families.layer_lists import read_layer_types, write_windows
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.families.rope_json import ORIGINAL_LENGTH
from launcher.families.stored import Mix, StoredAs
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions

USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_LENGTH: 4096}


@register_family
class GptOss(LlamaLike):
    model_type = "gpt_oss"
    architecture = "GptOssForCausalLM"
    keys = {
        "num_layers": ("num_hidden_layers", 36),
        "hidden_size": ("hidden_size", 2880),
        "num_heads": ("num_attention_heads", 64),
        "num_query_groups": ("num_key_value_heads", 8),
        "head_size": ("head_dim", 64),
        "vocab_size": ("vocab_size", 201088),
        "max_positions": ("max_position_embeddings", 131072),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "activation": ("hidden_act", "silu"),
        "activation_limit": ("swiglu_limit", 7.0),
        "tie_embeddings": ("tie_word_embeddings", False),
        "sliding_window": ("sliding_window", 128),
        "rope_theta": ("rope_theta", 150000.0),
    }
    expert_keys = {
        "num_experts": ("num_local_experts", 128),
        "top_k": ("num_experts_per_tok", 4),
        "ffn_hidden_size": ("intermediate_size", 2880),
        # Not `router_aux_loss_coef`: its published 0.9 would swamp the loss, and transformers
        # leaves it unused unless asked.
    }
    other_spellings = {"num_experts": "num_local_experts"}
    fixed = {**LlamaLike.fixed, "bias": True, "qkv_bias": True, "attention_sinks": True}
    required = {"attention_bias": True, "swiglu_alpha": 1.702}
    activations = {"silu": "clamped_swiglu"}
    translated = {"layer_types"}
    names_in_layer = {
        **LlamaLike.names_in_layer,
        "self_attention.core_attention.softmax_offset": "self_attn.sinks",
        "mlp.router": "mlp.router",
        "mlp.experts.{}.linear_fc1.weight": "mlp.experts.gate_up_proj[{}]",
        "mlp.experts.{}.linear_fc1.bias": "mlp.experts.gate_up_proj_bias[{}]",
        "mlp.experts.{}.linear_fc2.weight": "mlp.experts.down_proj[{}]",
        "mlp.experts.{}.linear_fc2.bias": "mlp.experts.down_proj_bias[{}]",
    }

    def respelled(self, config: Json) -> Json:
        """With no settings of rope, transformers takes the published ones."""
        has_rope = config.get("rope_scaling") or config.get("rope_parameters") is not None
        return super().respelled(config) | ({} if has_rope else {"rope_scaling": USUAL_ROPE})

    def read_config(self, config: Json, shape: Json) -> Json:
        types = read_layer_types(config, shape, "sliding", lambda number: number % 2 == 0)
        return types | {"ffn_hidden_size": shape["moe"]["ffn_hidden_size"]}

    def write_config(self, model: ModelOptions) -> Json:
        config = write_windows(model)
        return config if model.rope_scaling else config | {"rope_scaling": {"rope_type": "default"}}

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        stored = super().stored_as(tensor)
        if ".experts." not in tensor.name:
            return stored
        # The gate's and the up matrix's outputs take turns.
        mixes = (Mix(2, groups=tensor.fusion.rows[0]),) if tensor.fusion else ()
        return replace(stored, is_transposed=len(tensor.shape) == 2, mixes=mixes)
