"""The language models of multimodal ones, where they have the layers of another family."""

from launcher.families.deepseek import DeepSeekV3
from launcher.families.mistral import Mistral
from launcher.families.qwen3 import Qwen3
from launcher.families.qwen3_5 import VISION
from launcher.families.qwen3_moe import Qwen3Moe
from launcher.families.registry import register_family
from launcher.families.wrapper import Wrapper, in_either_place

MISTRAL3 = Wrapper(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    in_either_place("vision_tower.", "multi_modal_projector."),
    text_types=("mistral",),
    # Inside a wrapper, transformers gives every layer the same window.
    required={"layer_types": None},
)
QWEN3_VL_KEYS = {
    "max_positions": ("max_position_embeddings", 128000),
    "rope_theta": ("rope_theta", 5e5),
}


@register_family
class Qwen3VlText(Qwen3):
    """On text, its multimodal rope is the plain one."""

    model_type = "qwen3_vl_text"
    architecture, type_alone = Qwen3.architecture, Qwen3.model_type
    wrapper = Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", VISION)
    keys = {**Qwen3.keys, **QWEN3_VL_KEYS}
    fixed = {**Qwen3.fixed, "sliding_window": None}
    required = {**Qwen3.required, "use_sliding_window": False}


@register_family
class Qwen3VlMoeText(Qwen3Moe):
    model_type = "qwen3_vl_moe_text"
    architecture, type_alone = Qwen3Moe.architecture, Qwen3Moe.model_type
    wrapper = Wrapper("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", VISION)
    keys = {
        **Qwen3Moe.keys,
        **QWEN3_VL_KEYS,
        "num_heads": ("num_attention_heads", 16),
        "num_query_groups": ("num_key_value_heads", 16),
        "ffn_hidden_size": ("intermediate_size", 5632),
    }
    expert_keys = {
        **Qwen3Moe.expert_keys,
        "num_experts": ("num_experts", 60),
        "top_k": ("num_experts_per_tok", 4),
        "ffn_hidden_size": ("moe_intermediate_size", 1408),
    }
    fixed = {**Qwen3VlText.fixed, "moe.normalize_top_k": True}
    required = {**Qwen3VlText.required, "norm_topk_prob": True}
    peft_needs_stacks = may_transpose_stacks = True


@register_family
class Mistral3Text(Mistral):
    model_type = "mistral3_text"
    architecture, type_alone = Mistral.architecture, Mistral.model_type
    wrapper = MISTRAL3


@register_family
class KimiK25Text(DeepSeekV3):
    model_type = "kimi_k25_text"
    architecture, type_alone = DeepSeekV3.architecture, DeepSeekV3.model_type
    other_model_types = ()
    wrapper = Wrapper(
        "kimi_k25",
        "Kimi_K25ForConditionalGeneration",
        in_either_place("vision_tower.", "mm_projector."),
        text_types=("deepseek_v3", "kimi_k2"),
        other_architectures=("KimiK25ForConditionalGeneration",),
    )
    mtp = None
    peft_needs_stacks = True
