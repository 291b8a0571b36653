"""Ministral 3 and Devstral 2: Mistral under YaRN, with queries that grow with their position."""

from dataclasses import replace

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.families.llama import LlamaLike
from launcher.families.mistral import Mistral
from launcher.families.multimodal import MISTRAL3
from launcher.families.registry import register_family
from launcher.families.rope_json import ORIGINAL_LENGTH, rope_settings, write_rope
from launcher.options.model import ModelOptions

GROWTH = "llama_4_scaling_beta"
USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    GROWTH: 0.1,
}


@register_family
class Ministral3(LlamaLike):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    wrapper = replace(MISTRAL3, text_types=("ministral3",), required={})
    keys = {
        **Mistral.keys,
        "num_layers": ("num_hidden_layers", 34),
        "head_size": ("head_dim", 128),
        "vocab_size": ("vocab_size", 131072),
        "max_positions": ("max_position_embeddings", 262144),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "sliding_window": ("sliding_window", None),
    }
    fixed = Mistral.fixed
    translated = {"query_growth"}
    rope_methods = ("yarn",)

    def respelled(self, config: Json) -> Json:
        rope = rope_settings(config) or USUAL_ROPE
        plain = {key: rope[key] for key in rope.keys() - {GROWTH, "max_position_embeddings"}}
        return config | {"rope_scaling": None, "rope_parameters": plain, GROWTH: rope.get(GROWTH)}

    def read_config(self, config: Json, shape: Json) -> Json:
        if shape["rope_scaling"] is None or config[GROWTH] is None:
            raise UserError(f"rope_parameters is supported only as yarn with a {GROWTH}")
        return {"query_growth": config[GROWTH] or None}

    def write_config(self, model: ModelOptions) -> Json:
        return {
            "rope_scaling": write_rope(model)["rope_scaling"] | {GROWTH: model.query_growth or 0}
        }

    def other_misfits(self, model: ModelOptions) -> list[str]:
        return [] if model.rope_scaling else ["a model without model.rope_scaling"]
