"""Seed-OSS: Llama with a bias in the QKV layer."""

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


@register_family
class SeedOss(LlamaLike):
    model_type = "seed_oss"
    architecture = "SeedOssForCausalLM"
    keys = {
        **LlamaLike.keys,
        "num_layers": ("num_hidden_layers", 64),
        "num_heads": ("num_attention_heads", 80),
        "num_query_groups": ("num_key_value_heads", 8),
        "head_size": ("head_dim", 128),
        "ffn_hidden_size": ("intermediate_size", 27648),
        "vocab_size": ("vocab_size", 155136),
        "max_positions": ("max_position_embeddings", 524288),
        "qkv_bias": ("attention_bias", True),
        "bias": ("mlp_bias", False),
    }

    def read_config(self, config: Json, shape: Json) -> Json:
        if config.get("attention_out_bias", False) != shape["bias"]:
            raise UserError(
                "attention_out_bias and mlp_bias are supported only when they are equal"
            )
        return {}

    def write_config(self, model: ModelOptions) -> Json:
        return {"attention_out_bias": model.bias}
