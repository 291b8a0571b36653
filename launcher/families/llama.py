"""Llama 1 to 3, SmolLM2 and their like. Most other families differ from it in a few entries."""

from launcher.errors import UserError
from launcher.families.family import Family, Json, StoredNames
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions

# What most families with experts add to `names_in_layer`.
EXPERT_NAMES: StoredNames = {
    "mlp.router": "mlp.gate",
    "mlp.experts.{}.linear_fc1": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    "mlp.experts.{}.linear_fc2": "mlp.experts.{}.down_proj",
}


class LlamaLike(Family):
    """Llama's keys and names, without the rules that hold for `model_type` llama alone."""

    keys = {
        "num_layers": ("num_hidden_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "num_heads": ("num_attention_heads", 32),
        "num_query_groups": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "ffn_hidden_size": ("intermediate_size", 11008),
        "vocab_size": ("vocab_size", 32000),
        "max_positions": ("max_position_embeddings", 2048),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "tie_embeddings": ("tie_word_embeddings", False),
    }
    fixed = {
        "normalization": "rmsnorm",
        "position_embedding": "rope",
        "rope_fraction": 1.0,
        "qk_norm": False,
    }
    activations = {"silu": "swiglu", "swish": "swiglu"}

    prefix = "model."
    layers_name = "model.layers"
    names_outside_layers = {
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    }
    names_in_layer = {
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.q_layernorm": "self_attn.q_norm",
        "self_attention.k_layernorm": "self_attn.k_norm",
        "self_attention.linear_proj": "self_attn.o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": "mlp.down_proj",
    }
    ignored_names = (".rotary_emb.inv_freq",)


@register_family
class Llama(LlamaLike):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    keys = {**LlamaLike.keys, "bias": ("mlp_bias", False), "qkv_bias": ("attention_bias", False)}
    fixed = {**LlamaLike.fixed, "sliding_window": None}
    heads_divide_width = True

    def read_config(self, config: Json, shape: Json) -> Json:
        if shape["bias"] != shape["qkv_bias"]:
            raise UserError("attention_bias and mlp_bias are supported only when they are equal")
        return {}

    def needs(self, model: ModelOptions) -> Json:
        return {**self.fixed, "qkv_bias": model.bias}
