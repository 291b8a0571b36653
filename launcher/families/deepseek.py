"""DeepSeek-V2 and V3: latent attention, and experts behind a few dense layers."""

from typing import ClassVar

from launcher.errors import UserError
from launcher.families.deepseek_experts import BIASED_SIGMOID_ROUTER, WithDeepSeekExperts
from launcher.families.family import Json
from launcher.families.layer_lists import count_in
from launcher.families.llama import LlamaLike
from launcher.families.mtp_names import AFTER_THE_LAYERS, MtpNames
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions


class DeepSeek(WithDeepSeekExperts):
    """What the two have in common."""

    # The default of transformers for `qk_nope_head_dim`.
    usual_plain_head_size = 128

    keys = {
        # Their `head_dim` is only the part of a head that rope turns.
        **{ours: theirs for ours, theirs in LlamaLike.keys.items() if ours != "head_size"},
        "latent_attention.query_rank": ("q_lora_rank", 1536),
        "latent_attention.key_value_rank": ("kv_lora_rank", 512),
        "latent_attention.rope_head_size": ("qk_rope_head_dim", 64),
        "latent_attention.value_head_size": ("v_head_dim", 128),
    }
    fixed = {**LlamaLike.fixed, "bias": False, "qkv_bias": False}
    required = {"attention_bias": False, "moe_layer_freq": 1}
    rope_methods = ("linear", "yarn")
    names_in_layer = {
        **WithDeepSeekExperts.names_in_layer,
        "self_attention.linear_q_proj": "self_attn.q_proj",
        "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
        "self_attention.q_layernorm": "self_attn.q_a_layernorm",
        "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
        "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
        "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
        "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    }

    def read_config(self, config: Json, shape: Json) -> Json:
        if shape["num_query_groups"] not in (None, shape["num_heads"]):
            raise UserError("num_key_value_heads must equal num_attention_heads")
        turned = shape["latent_attention"]["rope_head_size"]
        head_size = count_in(config, "qk_nope_head_dim", self.usual_plain_head_size) + turned
        return super().read_config(config, shape) | {"head_size": head_size}

    def write_config(self, model: ModelOptions) -> Json:
        config = {"qk_nope_head_dim": model.head_size - model.rope_width}
        return super().write_config(model) | config


@register_family
class DeepSeekV2(DeepSeek):
    model_type = "deepseek_v2"
    architecture = "DeepseekV2ForCausalLM"
    keys = {**DeepSeek.keys, "vocab_size": ("vocab_size", 102400)}
    expert_keys = {
        "num_experts": ("n_routed_experts", 64),
        "top_k": ("num_experts_per_tok", 6),
        "ffn_hidden_size": ("moe_intermediate_size", 1407),
        "scale": ("routed_scaling_factor", 1.0),
    }
    usual_dense_layers, usual_shared_experts = 0, 2
    fixed = {**DeepSeek.fixed, "moe.normalize_top_k": False}
    # transformers never normalises the chosen weights here, whatever config.json says.
    required = {
        **DeepSeek.required,
        "mlp_bias": False,
        "norm_topk_prob": False,
        "scoring_func": "softmax",
    }
    translated = {*DeepSeek.translated, "moe.num_groups", "moe.top_groups"}
    heads_divide_width = True

    def respelled(self, config: Json) -> Json:
        """transformers has no default for the experts of a token. Both published models have 6."""
        return config | {"num_experts_per_tok": config.get("num_experts_per_tok") or 6}

    def read_config(self, config: Json, shape: Json) -> Json:
        changes, method = super().read_config(config, shape), config.get("topk_method", "greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise UserError(f"topk_method={method!r} is not supported")
        if method == "greedy" or (groups := count_in(config, "n_group", 0, least=1)) == 1:
            return changes
        return changes | {
            "moe.num_groups": groups,
            "moe.top_groups": count_in(config, "topk_group", 0, least=1),
            "moe.group_score_experts": 1,
        }

    def write_config(self, model: ModelOptions) -> Json:
        groups, chosen = (model.moe.num_groups, model.moe.top_groups) if model.moe else (1, 1)
        method = "greedy" if groups == 1 else "group_limited_greedy"
        routing = {"topk_method": method, "n_group": groups, "topk_group": chosen}
        return super().write_config(model) | routing

    def needs(self, model: ModelOptions) -> Json:
        has_groups = model.moe is not None and model.moe.num_groups > 1
        return {**self.fixed, **({"moe.group_score_experts": 1} if has_groups else {})}


@register_family
class DeepSeekV3(DeepSeek):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    other_model_types: ClassVar[tuple[str, ...]] = ("kimi_k2",)
    mtp: ClassVar[MtpNames | None] = AFTER_THE_LAYERS
    keys = {
        **DeepSeek.keys,
        "num_layers": ("num_hidden_layers", 61),
        "hidden_size": ("hidden_size", 7168),
        "num_heads": ("num_attention_heads", 128),
        "num_query_groups": ("num_key_value_heads", 128),
        "ffn_hidden_size": ("intermediate_size", 18432),
        "vocab_size": ("vocab_size", 129280),
        "max_positions": ("max_position_embeddings", 4096),
        "latent_attention.rope_interleaved": ("rope_interleave", True),
    }
    expert_keys = {
        "num_experts": ("n_routed_experts", 256),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("moe_intermediate_size", 2048),
        "normalize_top_k": ("norm_topk_prob", True),
        "scale": ("routed_scaling_factor", 2.5),
        "num_groups": ("n_group", 8),
        "top_groups": ("topk_group", 4),
    }
    usual_dense_layers, usual_shared_experts = 3, 1
    fixed = {**DeepSeek.fixed, **BIASED_SIGMOID_ROUTER}
    required = {**DeepSeek.required, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
