"""Mistral: Llama without biases, and with a sliding window."""

from launcher.families.family import Json
from launcher.families.layer_lists import layer_types_of, read_layer_types
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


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
    translated = {"layer_types"}

    def read_config(self, config: Json, shape: Json) -> Json:
        """With a list of layers, transformers takes the model for a Ministral."""
        if config.get("layer_types") is None:
            return {}
        return read_layer_types(config, shape, "sliding", lambda number: True)

    def write_config(self, model: ModelOptions) -> Json:
        return {"layer_types": layer_types_of(model)} if len(set(model.layer_pattern)) > 1 else {}
