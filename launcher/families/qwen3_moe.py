"""Qwen3 with experts."""

from launcher.families.family import Json
from launcher.families.layer_lists import read_dense_layers, write_dense_layers
from launcher.families.llama import EXPERT_NAMES
from launcher.families.qwen3 import Qwen3
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


@register_family
class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    keys = {
        **Qwen3.keys,
        "num_layers": ("num_hidden_layers", 24),
        "hidden_size": ("hidden_size", 2048),
        "num_query_groups": ("num_key_value_heads", 4),
        "head_size": ("head_dim", None),
        "ffn_hidden_size": ("intermediate_size", 6144),
    }
    expert_keys = {
        "num_experts": ("num_experts", 128),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("moe_intermediate_size", 768),
        "normalize_top_k": ("norm_topk_prob", False),
        "aux_loss_coeff": ("router_aux_loss_coef", 0.001),
    }
    other_spellings = {"num_local_experts": "num_experts"}
    translated = {"moe.dense_layers"}
    names_in_layer = {**Qwen3.names_in_layer, **EXPERT_NAMES}

    def read_config(self, config: Json, shape: Json) -> Json:
        """A window holds for all its layers."""
        window = {} if config.get("use_sliding_window") else {"sliding_window": None}
        return window | read_dense_layers(config, shape)

    def write_config(self, model: ModelOptions) -> Json:
        return {"use_sliding_window": model.sliding_window is not None} | write_dense_layers(model)
