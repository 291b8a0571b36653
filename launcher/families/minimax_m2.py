"""MiniMax-M2: Mixtral's experts behind a sigmoid router, and a QK norm over all heads."""

from dataclasses import replace

from launcher.families.blocks import AttentionBlock
from launcher.families.deepseek_experts import BIASED_SIGMOID_ROUTER
from launcher.families.description import Blocks
from launcher.families.family import Json
from launcher.families.layer_lists import count_in
from launcher.families.mixtral import Mixtral
from launcher.families.registry import register_family
from launcher.families.standard import StandardBlocks
from launcher.options.model import ModelOptions

USUAL_HEAD_SIZE = 128


@register_family
class MiniMaxM2(Mixtral):
    model_type = "minimax_m2"
    architecture = "MiniMaxM2ForCausalLM"
    keys = {
        **{ours: theirs for ours, theirs in Mixtral.keys.items() if ours != "sliding_window"},
        "num_layers": ("num_hidden_layers", 62),
        "hidden_size": ("hidden_size", 3072),
        "num_heads": ("num_attention_heads", 48),
        "head_size": ("head_dim", USUAL_HEAD_SIZE),
        "vocab_size": ("vocab_size", 200064),
        "max_positions": ("max_position_embeddings", 196608),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "rope_theta": ("rope_theta", 5e6),
        "rope_fraction": ("partial_rotary_factor", 1.0),
    }
    expert_keys = {
        **Mixtral.expert_keys,
        "num_experts": ("num_local_experts", 256),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden_size": ("intermediate_size", 1536),
    }
    other_spellings = {"num_experts": "num_local_experts"}
    fixed = {
        **{ours: value for ours, value in Mixtral.fixed.items() if ours != "rope_fraction"},
        **BIASED_SIGMOID_ROUTER,
    }
    required = {
        **Mixtral.required,
        # The published files have these, and transformers takes them for granted.
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "shared_intermediate_size": 0,
    }
    names_in_layer = {
        **Mixtral.names_in_layer,
        "self_attention.q_norm": "self_attn.q_norm",
        "self_attention.k_norm": "self_attn.k_norm",
        "mlp.router.expert_bias": "block_sparse_moe.e_score_correction_bias",
    }

    def layer(self, blocks: StandardBlocks, number: int) -> Blocks:
        layer = blocks.layer(number)
        if isinstance(attention := layer["self_attention"], AttentionBlock):
            layer["self_attention"] = replace(attention, all_heads_norm=blocks.norm())
        return layer

    def respelled(self, config: Json) -> Json:
        """The published files count the values that rope turns."""
        config = super().respelled(config)
        if config.get("rotary_dim") is None:
            return config
        head_size = count_in(config, "head_dim", USUAL_HEAD_SIZE, least=1)
        return {"partial_rotary_factor": count_in(config, "rotary_dim", 0) / head_size} | config

    def write_config(self, model: ModelOptions) -> Json:
        return {"rotary_dim": model.rope_width}
