"""Qwen2 and Qwen2.5: a bias in the QKV layer alone, and a window that is off unless asked for."""

from launcher.families.family import Json
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


@register_family
class Qwen2(LlamaLike):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    keys = {
        **LlamaLike.keys,
        "num_query_groups": ("num_key_value_heads", 32),
        "ffn_hidden_size": ("intermediate_size", 22016),
        "vocab_size": ("vocab_size", 151936),
        "max_positions": ("max_position_embeddings", 32768),
        "sliding_window": ("sliding_window", 4096),
    }
    fixed = {**LlamaLike.fixed, "bias": False, "qkv_bias": True}

    def read_config(self, config: Json, shape: Json) -> Json:
        is_used = config.get("use_sliding_window") and self.has_sliding_layer(config, shape)
        return {} if is_used else {"sliding_window": None}

    def has_sliding_layer(self, config: Json, shape: Json) -> bool:
        if isinstance(config.get("layer_types"), list):
            return "sliding_attention" in config["layer_types"]
        first_sliding = config.get("max_window_layers", 28)
        return not isinstance(first_sliding, int) or first_sliding < shape["num_layers"]

    def write_config(self, model: ModelOptions) -> Json:
        return {"use_sliding_window": model.sliding_window is not None}
