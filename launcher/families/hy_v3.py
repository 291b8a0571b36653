"""Hunyuan 3: Qwen3's attention, with DeepSeek-V3's experts under other names."""

from launcher.families.deepseek_experts import BIASED_SIGMOID_ROUTER, SHARED, WithDeepSeekExperts
from launcher.families.llama import LlamaLike
from launcher.families.mtp_names import AFTER_THE_LAYERS, MtpNames
from launcher.families.registry import register_family

THEIR_SHARED = "mlp.shared_mlp"


@register_family
class HyV3(WithDeepSeekExperts):
    model_type = "hy_v3"
    architecture = "HYV3ForCausalLM"
    mtp = MtpNames(
        AFTER_THE_LAYERS.count_key,
        AFTER_THE_LAYERS.layer,
        {**AFTER_THE_LAYERS.slots, "final_layernorm": "model.layers.{number}.final_layernorm"},
    )
    keys = {
        **LlamaLike.keys,
        "num_layers": ("num_hidden_layers", 80),
        "num_heads": ("num_attention_heads", 64),
        "num_query_groups": ("num_key_value_heads", 8),
        "head_size": ("head_dim", 128),
        "ffn_hidden_size": ("intermediate_size", 13312),
        "vocab_size": ("vocab_size", 120832),
        "max_positions": ("max_position_embeddings", 131072),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "rope_theta": ("rope_theta", 11158840.0),
    }
    expert_keys = {
        "num_experts": ("num_experts", 192),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("moe_intermediate_size", 1536),
        "scale": ("router_scaling_factor", 2.826),
    }
    other_spellings = {"num_local_experts": "num_experts"}
    usual_dense_layers, usual_shared_experts = 1, 1
    shared_experts_key = "num_shared_experts"
    lists_dense_layers, counts_dense_layers = True, False
    fixed = {
        **LlamaLike.fixed,
        **BIASED_SIGMOID_ROUTER,
        "bias": False,
        "qkv_bias": False,
        "qk_norm": True,
        "moe.normalize_top_k": True,
    }
    required = {
        "attention_bias": False,
        "mlp_bias": False,
        # The published files have these, and transformers takes them for granted.
        "qk_norm": True,
        "route_norm": True,
        "moe_router_use_sigmoid": True,
        "moe_router_enable_expert_bias": True,
    }
    names_in_layer = {
        **WithDeepSeekExperts.names_in_layer,
        "mlp.router": "mlp.router.gate",
        "mlp.router.expert_bias": "mlp.expert_bias",
        f"{SHARED}.linear_fc1": (f"{THEIR_SHARED}.gate_proj", f"{THEIR_SHARED}.up_proj"),
        f"{SHARED}.linear_fc2": f"{THEIR_SHARED}.down_proj",
    }
    renamed_modules = {"mlp.router.gate": "mlp.gate", THEIR_SHARED: SHARED}
    peft_needs_stacks = True
