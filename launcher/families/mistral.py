"""Mistral: Llama without biases, and with a sliding window."""

from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family


@register_family
class Mistral(LlamaLike):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    keys = {
        **LlamaLike.keys,
        "num_query_groups": ("num_key_value_heads", 8),
        "ffn_hidden_size": ("intermediate_size", 14336),
        "max_positions": ("max_position_embeddings", 131072),
        "sliding_window": ("sliding_window", 4096),
    }
    fixed = {**LlamaLike.fixed, "bias": False, "qkv_bias": False}
