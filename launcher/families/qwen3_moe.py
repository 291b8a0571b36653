"""Qwen3 with experts in every layer."""

from launcher.families.family import Json
from launcher.families.qwen3 import Qwen3
from launcher.families.registry import register_family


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
    required = {**Qwen3.required, "decoder_sparse_step": 1, "mlp_only_layers": []}
    names_in_layer = {
        **Qwen3.names_in_layer,
        "mlp.router": "mlp.gate",
        "mlp.experts.{}.linear_fc1": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        "mlp.experts.{}.linear_fc2": "mlp.experts.{}.down_proj",
    }

    def has_sliding_layer(self, config: Json, shape: Json) -> bool:
        return True
