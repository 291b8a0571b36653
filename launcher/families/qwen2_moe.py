"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with experts, and a gated one that all tokens share."""

from launcher.families.family import Json, StoredNames
from launcher.families.layer_lists import read_dense_layers, write_dense_layers
from launcher.families.llama import EXPERT_NAMES, LlamaLike
from launcher.families.qwen2 import Qwen2
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions

GATED_SHARED_EXPERT_NAMES: StoredNames = {
    "mlp.shared_experts.linear_fc1": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    "mlp.shared_experts.linear_fc2": "mlp.shared_expert.down_proj",
    "mlp.shared_experts.gate_weight": "mlp.shared_expert_gate.weight",
}


@register_family
class Qwen2Moe(Qwen2):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    keys = {
        **Qwen2.keys,
        "num_layers": ("num_hidden_layers", 24),
        "hidden_size": ("hidden_size", 2048),
        "num_heads": ("num_attention_heads", 16),
        "num_query_groups": ("num_key_value_heads", 16),
        "ffn_hidden_size": ("intermediate_size", 5632),
        "qkv_bias": ("qkv_bias", True),
    }
    expert_keys = {
        "num_experts": ("num_experts", 60),
        "top_k": ("num_experts_per_tok", 4),
        "ffn_hidden_size": ("moe_intermediate_size", 1408),
        "shared_ffn_hidden_size": ("shared_expert_intermediate_size", 5632),
        "normalize_top_k": ("norm_topk_prob", False),
        "aux_loss_coeff": ("router_aux_loss_coef", 0.001),
    }
    fixed = {**LlamaLike.fixed, "bias": False, "moe.shared_gate": True}
    translated = {*Qwen2.translated, "moe.dense_layers"}
    names_in_layer = {**Qwen2.names_in_layer, **EXPERT_NAMES, **GATED_SHARED_EXPERT_NAMES}

    def respelled(self, config: Json) -> Json:
        """transformers saves an unused window as 0."""
        return config if config.get("use_sliding_window") else config | {"sliding_window": None}

    def read_config(self, config: Json, shape: Json) -> Json:
        return super().read_config(config, shape) | read_dense_layers(config, shape)

    def slides(self, number: int, max_window_layers: int) -> bool:
        return number % 2 == 0 and number < max_window_layers

    def write_config(self, model: ModelOptions) -> Json:
        return super().write_config(model) | write_dense_layers(model)
