"""GPT-2: learned positions, LayerNorm, biases everywhere, and weights stored transposed."""

from launcher.families.family import Family, Json
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


@register_family
class Gpt2(Family):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    keys = {
        "num_layers": ("n_layer", 12),
        "hidden_size": ("n_embd", 768),
        "num_heads": ("n_head", 12),
        "ffn_hidden_size": ("n_inner", None),
        "vocab_size": ("vocab_size", 50257),
        "max_positions": ("n_positions", 1024),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
    }
    fixed = {
        "normalization": "layernorm",
        "position_embedding": "learned",
        "bias": True,
        "qkv_bias": True,
        "qk_norm": False,
        "sliding_window": None,
    }
    activations = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}
    heads_divide_width = True
    required = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }

    prefix = "transformer."
    layers_name = "transformer.h"
    names_outside_layers = {
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
    }
    names_in_layer = {
        "input_layernorm": "ln_1",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "pre_mlp_layernorm": "ln_2",
        "mlp.linear_fc1": "mlp.c_fc",
        "mlp.linear_fc2": "mlp.c_proj",
    }
    ignored_names = (".attn.bias", ".attn.masked_bias")
    is_transposed = True

    def needs(self, model: ModelOptions) -> Json:
        heads = model.num_heads
        return {**self.fixed, "num_query_groups": heads, "head_size": model.hidden_size // heads}
