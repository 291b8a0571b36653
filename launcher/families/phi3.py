"""Phi-3 and Phi-4: Llama with its matrices stored fused, and LongRoPE."""

from launcher.families.family import Json
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.families.rope_json import ORIGINAL_LENGTH, rope_settings
from launcher.options.model import ModelOptions


@register_family
class Phi3(LlamaLike):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    keys = {
        **LlamaLike.keys,
        "hidden_size": ("hidden_size", 3072),
        "ffn_hidden_size": ("intermediate_size", 8192),
        "vocab_size": ("vocab_size", 32064),
        "max_positions": ("max_position_embeddings", 4096),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "sliding_window": ("sliding_window", None),
        "rope_fraction": ("partial_rotary_factor", 1.0),
    }
    fixed = {
        "normalization": "rmsnorm",
        "position_embedding": "rope",
        "bias": False,
        "qkv_bias": False,
        "qk_norm": False,
    }
    rope_methods = ("longrope",)
    names_in_layer = {
        **LlamaLike.names_in_layer,
        "self_attention.linear_qkv": "self_attn.qkv_proj",
        "mlp.linear_fc1": "mlp.gate_up_proj",
    }

    def respelled(self, config: Json) -> Json:
        """The first files called LongRoPE "su" or "yarn"."""
        rope = rope_settings(config)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            config = config | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return {ORIGINAL_LENGTH: 4096} | config

    def write_config(self, model: ModelOptions) -> Json:
        """transformers 4 takes three entries in `rope_scaling`, and works the others out."""
        if (scaling := model.rope_scaling) is None:
            return {}
        factors = {"short_factor": scaling.short_factors, "long_factor": scaling.long_factors}
        rope: Json = {"type": "longrope"} | {key: list(each or ()) for key, each in factors.items()}
        if scaling.factor * scaling.original_max_positions != model.max_positions:
            rope["factor"] = scaling.factor
        if scaling.attention_factor is not None:
            rope["attention_factor"] = scaling.attention_factor
        return {"rope_scaling": rope}

    def other_misfits(self, model: ModelOptions) -> list[str]:
        if model.rope_scaling is None or model.head_size * model.num_heads == model.hidden_size:
            return []
        return [f"model.head_size={model.head_size} (LongRoPE needs hidden_size / num_heads)"]
