"""What a model is made of, and the Hugging Face families that hold one. Nothing imports torch.

`describing.py` gives the one description that plans, weights, checkpoints and exports all read.
"""

from importlib import import_module

from launcher.families.registry import register_family

__all__ = ["register_family"]

# In the order in which an export tries them.
_MODULES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt2", "mixtral", "qwen2_moe"),
    *("glm4_moe", "deepseek", "gemma", "gpt_oss", "phi3", "qwen3_next", "qwen3_5"),
    *("smollm3", "olmo3", "seed_oss", "glm4_moe_lite", "hy_v3", "minimax_m2", "multimodal"),
    *("gemma4", "deepseek_v32", "ministral3"),
)
for _module in _MODULES:
    import_module(f"{__name__}.{_module}")
