"""Qwen3: Qwen2 with a norm on each query and key head, in place of the bias."""

from launcher.families.qwen2 import Qwen2
from launcher.families.registry import register_family


@register_family
class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    keys = {**Qwen2.keys, "head_size": ("head_dim", 128)}
    fixed = {**Qwen2.fixed, "qkv_bias": False, "qk_norm": True}
    required = {"attention_bias": False}
