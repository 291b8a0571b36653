"""Gemma 2 and 3: norms around each block, GeGLU, scaled embeddings, and windows in most layers."""

import math

from launcher.families.family import Json
from launcher.families.layer_lists import count_in, read_layer_types, write_windows
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.families.rope_json import scaled_sliding_rope, with_sliding_rope_apart
from launcher.families.wrapper import Wrapper, in_either_place
from launcher.options.model import ModelOptions


@register_family
class Gemma2(LlamaLike):
    model_type = "gemma2"
    architecture = "Gemma2ForCausalLM"
    keys = {
        **LlamaLike.keys,
        "num_layers": ("num_hidden_layers", 26),
        "hidden_size": ("hidden_size", 2304),
        "num_heads": ("num_attention_heads", 8),
        "num_query_groups": ("num_key_value_heads", 4),
        "head_size": ("head_dim", 256),
        "ffn_hidden_size": ("intermediate_size", 9216),
        "vocab_size": ("vocab_size", 256000),
        "max_positions": ("max_position_embeddings", 8192),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "sliding_window": ("sliding_window", 4096),
        "attention_soft_cap": ("attn_logit_softcapping", 50.0),
        "logit_soft_cap": ("final_logit_softcapping", 30.0),
    }
    fixed = {
        **LlamaLike.fixed,
        "bias": False,
        "qkv_bias": False,
        "norm_zero_centered": True,
        "post_norms": True,
        "scale_embeddings": True,
    }
    required = {"attention_bias": False, "use_bidirectional_attention": False}
    activations = {"gelu_pytorch_tanh": "geglu"}
    translated = {"layer_types", "attention_scale"}
    heads_divide_width = True
    names_in_layer = {
        **LlamaLike.names_in_layer,
        "post_attention_layernorm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    }

    def full_layer_period(self, config: Json) -> int:
        """For a config.json without `layer_types`: every layer of this many is a full one."""
        return 2

    def read_config(self, config: Json, shape: Json) -> Json:
        period, width = (
            self.full_layer_period(config),
            count_in(config, "query_pre_attn_scalar", 256, 1),
        )
        scale = None if width == shape["head_size"] else width**-0.5
        types = read_layer_types(config, shape, "sliding", lambda number: (number + 1) % period)
        return types | {"attention_scale": scale}

    def write_config(self, model: ModelOptions) -> Json:
        return {
            **write_windows(model),
            "query_pre_attn_scalar": round(_scaled_width(model)),
        }

    def other_misfits(self, model: ModelOptions) -> list[str]:
        if math.isclose(width := _scaled_width(model), round(width), rel_tol=1e-6):
            return []
        return [f"model.attention_scale={model.attention_scale} (needs 1 / sqrt of a whole number)"]


def _scaled_width(model: ModelOptions) -> float:
    """The head size for which the model's scale would be the usual one."""
    return model.head_size if model.attention_scale is None else model.attention_scale**-2


@register_family
class Gemma3Text(Gemma2):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    wrapper = Wrapper(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        untrained=in_either_place("vision_tower.", "multi_modal_projector."),
        required={"final_logit_softcapping": None},
    )
    keys = {
        **Gemma2.keys,
        "vocab_size": ("vocab_size", 262208),
        "max_positions": ("max_position_embeddings", 131072),
        "logit_soft_cap": ("final_logit_softcapping", None),
        "rope_theta": ("rope_theta", 1e6),
        "sliding_rope_theta": ("rope_local_base_freq", 1e4),
    }
    # transformers leaves this family's attention uncapped, whatever config.json says.
    fixed = {**Gemma2.fixed, "qk_norm": True, "attention_soft_cap": None}
    required = {**Gemma2.required, "attn_logit_softcapping": None}

    def respelled(self, config: Json) -> Json:
        return with_sliding_rope_apart({"rope_local_base_freq": 1e4} | config)

    def full_layer_period(self, config: Json) -> int:
        return count_in(config, "sliding_window_pattern", 6, least=1)

    def read_config(self, config: Json, shape: Json) -> Json:
        changes = super().read_config(config, shape)
        return changes if "layer_types" in changes else changes | {"sliding_rope_theta": None}

    def write_config(self, model: ModelOptions) -> Json:
        local = model.sliding_rope_theta or model.rope_theta
        return super().write_config(model) | {"rope_local_base_freq": local}

    def other_misfits(self, model: ModelOptions) -> list[str]:
        return super().other_misfits(model) + scaled_sliding_rope(model)
