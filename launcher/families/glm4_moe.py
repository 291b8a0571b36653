"""GLM-4.5 and its successors: DeepSeek-V3's experts, with grouped queries and half a rope."""

from launcher.families.deepseek_experts import BIASED_SIGMOID_ROUTER, WithDeepSeekExperts
from launcher.families.llama import LlamaLike
from launcher.families.mtp_names import AFTER_THE_LAYERS
from launcher.families.registry import register_family


@register_family
class Glm4Moe(WithDeepSeekExperts):
    model_type = "glm4_moe"
    architecture = "Glm4MoeForCausalLM"
    mtp = AFTER_THE_LAYERS
    keys = {
        **LlamaLike.keys,
        "num_layers": ("num_hidden_layers", 46),
        "num_heads": ("num_attention_heads", 96),
        "num_query_groups": ("num_key_value_heads", 8),
        "ffn_hidden_size": ("intermediate_size", 10944),
        "vocab_size": ("vocab_size", 151552),
        "max_positions": ("max_position_embeddings", 131072),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "rope_fraction": ("partial_rotary_factor", 0.5),
        "qkv_bias": ("attention_bias", False),
        "qk_norm": ("use_qk_norm", False),
    }
    expert_keys = {
        "num_experts": ("n_routed_experts", 128),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("moe_intermediate_size", 1408),
        "normalize_top_k": ("norm_topk_prob", True),
        "scale": ("routed_scaling_factor", 1.0),
        "num_groups": ("n_group", 1),
        "top_groups": ("topk_group", 1),
    }
    usual_dense_layers, usual_shared_experts = 1, 1
    fixed = {
        "normalization": "rmsnorm",
        "position_embedding": "rope",
        "bias": False,
        **BIASED_SIGMOID_ROUTER,
    }
