"""Qwen2 and Qwen2.5: a bias in the QKV layer alone, and a window that is off unless asked for."""

from launcher.families.family import Json
from launcher.families.layer_lists import count_in, layer_types_of, read_layer_types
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
    translated = {"layer_types"}

    def read_config(self, config: Json, shape: Json) -> Json:
        if not config.get("use_sliding_window"):
            return {"sliding_window": None}
        bound = count_in(config, "max_window_layers", 28)
        return read_layer_types(config, shape, "sliding", lambda number: self.slides(number, bound))

    def slides(self, number: int, max_window_layers: int) -> bool:
        """For a config.json without `layer_types`."""
        return number >= max_window_layers

    def write_config(self, model: ModelOptions) -> Json:
        if model.sliding_window is None:
            return {"use_sliding_window": False}
        types = layer_types_of(model)
        # For readers that do not know `layer_types`.
        first = [*types, "sliding_attention"].index("sliding_attention")
        return {"use_sliding_window": True, "layer_types": types, "max_window_layers": first}
