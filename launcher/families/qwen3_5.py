"""The language models of Qwen3.5: Qwen3-Next's layers, with their projection in four tensors."""

from launcher.families.llama import EXPERT_NAMES
from launcher.families.mtp_names import under_mtp
from launcher.families.qwen2_moe import GATED_SHARED_EXPERT_NAMES
from launcher.families.qwen3_next import Qwen3Next, WithDeltaNet
from launcher.families.registry import register_family
from launcher.families.stored import Mix
from launcher.families.tensors import Fusion
from launcher.families.wrapper import Wrapper

VISION = ("model.visual.",)


@register_family
class Qwen35(WithDeltaNet):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    wrapper = Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", VISION, also_loads_as_text=True)
    mtp = under_mtp("mtp_num_hidden_layers")
    keys = {
        **WithDeltaNet.keys,
        "num_query_groups": ("num_key_value_heads", 4),
        "ffn_hidden_size": ("intermediate_size", 12288),
        "vocab_size": ("vocab_size", 248320),
    }
    required = {**WithDeltaNet.required, "attn_output_gate": True}
    names_in_layer = {
        **WithDeltaNet.names_in_layer,
        "self_attention.in_proj": tuple(
            f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")
        ),
    }

    def projection_mixes(self, fusion: Fusion) -> tuple[Mix, ...]:
        return Mix(3), Mix(1), Mix(1), Mix(1)


@register_family
class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    wrapper = Wrapper(
        "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", VISION, also_loads_as_text=True
    )
    peft_needs_stacks = True
    keys = {
        **{ours: theirs for ours, theirs in Qwen35.keys.items() if ours != "ffn_hidden_size"},
        "num_layers": ("num_hidden_layers", 40),
        "hidden_size": ("hidden_size", 2048),
        "num_query_groups": ("num_key_value_heads", 2),
    }
    expert_keys = {
        **Qwen3Next.expert_keys,
        "num_experts": ("num_experts", 256),
        "top_k": ("num_experts_per_tok", 8),
    }
    fixed = {**Qwen3Next.fixed, "moe.normalize_top_k": True}
    required = {**Qwen35.required, "norm_topk_prob": True, "mlp_only_layers": []}
    names_in_layer = {**Qwen35.names_in_layer, **EXPERT_NAMES, **GATED_SHARED_EXPERT_NAMES}
