"""GLM-4.7-Flash: DeepSeek-V3's layers at other sizes."""

from launcher.families.deepseek import DeepSeekV3
from launcher.families.registry import register_family


@register_family
class Glm4MoeLite(DeepSeekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    other_model_types = ()
    keys = {
        **DeepSeekV3.keys,
        "num_layers": ("num_hidden_layers", 47),
        "hidden_size": ("hidden_size", 2048),
        "num_heads": ("num_attention_heads", 20),
        "num_query_groups": ("num_key_value_heads", 20),
        "ffn_hidden_size": ("intermediate_size", 10240),
        "vocab_size": ("vocab_size", 154880),
        "max_positions": ("max_position_embeddings", 202752),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "latent_attention.query_rank": ("q_lora_rank", 768),
        "latent_attention.value_head_size": ("v_head_dim", 256),
    }
    expert_keys = {
        **DeepSeekV3.expert_keys,
        "num_experts": ("n_routed_experts", 64),
        "top_k": ("num_experts_per_tok", 4),
        "ffn_hidden_size": ("moe_intermediate_size", 1536),
        "scale": ("routed_scaling_factor", 1.8),
        "num_groups": ("n_group", 1),
        "top_groups": ("topk_group", 1),
    }
    usual_dense_layers, usual_plain_head_size = 1, 192
    lists_dense_layers, counts_dense_layers = True, False
