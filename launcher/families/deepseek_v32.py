"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, with an indexer that chooses each query's keys."""

from launcher.errors import UserError
from launcher.families.deepseek import DeepSeekV3
from launcher.families.family import Json
from launcher.families.layer_lists import count_in, layers_listed_as, layers_that_share_a_choice
from launcher.families.registry import register_family
from launcher.options.model import ModelOptions

OURS, THEIRS = "self_attention.indexer", "self_attn.indexer"


@register_family
class DeepSeekV32(DeepSeekV3):
    model_type = "deepseek_v32"
    architecture = "DeepseekV32ForCausalLM"
    other_model_types = ()
    keys = {
        **DeepSeekV3.keys,
        "max_positions": ("max_position_embeddings", 163840),
        "indexer.num_heads": ("index_n_heads", 64),
        "indexer.head_size": ("index_head_dim", 128),
        "indexer.top_k": ("index_topk", 2048),
    }
    other_spellings = {"num_experts": "n_routed_experts"}
    fixed = {
        **DeepSeekV3.fixed,
        "latent_attention.rope_interleaved": True,
        "indexer.rope_interleaved": False,
    }
    required = {**DeepSeekV3.required, "mlp_bias": False, "rope_interleave": True}
    lists_dense_layers = True
    names_in_layer = {
        **DeepSeekV3.names_in_layer,
        f"{OURS}.linear_wq_b": f"{THEIRS}.wq_b",
        f"{OURS}.linear_wk": f"{THEIRS}.wk",
        f"{OURS}.k_norm": f"{THEIRS}.k_norm",
        f"{OURS}.linear_weights_proj": f"{THEIRS}.weights_proj",
    }


@register_family
class GlmMoeDsa(DeepSeekV32):
    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"
    keys = {
        **DeepSeekV32.keys,
        "num_layers": ("num_hidden_layers", 78),
        "hidden_size": ("hidden_size", 6144),
        "num_heads": ("num_attention_heads", 64),
        "num_query_groups": ("num_key_value_heads", 64),
        "ffn_hidden_size": ("intermediate_size", 12288),
        "vocab_size": ("vocab_size", 154880),
        "max_positions": ("max_position_embeddings", 202752),
        "norm_epsilon": ("rms_norm_eps", 1e-5),
        "latent_attention.query_rank": ("q_lora_rank", 2048),
        "latent_attention.value_head_size": ("v_head_dim", 256),
        "indexer.num_heads": ("index_n_heads", 32),
    }
    expert_keys = {
        **DeepSeekV32.expert_keys,
        "num_groups": ("n_group", 1),
        "top_groups": ("topk_group", 1),
    }
    usual_plain_head_size = 192
    fixed = {**DeepSeekV32.fixed, "indexer.rope_interleaved": True}
    required = {**DeepSeekV32.required, "indexer_rope_interleave": True}
    translated = {*DeepSeekV32.translated, "indexer.shared_layers"}

    def read_config(self, config: Json, shape: Json) -> Json:
        if 0 in (shared := _shared_layers(config, shape["num_layers"])):
            raise UserError("indexer_types: the first layer has no earlier one to share with")
        return super().read_config(config, shape) | {"indexer.shared_layers": shared}

    def write_config(self, model: ModelOptions) -> Json:
        shared = model.indexer.shared_layers if model.indexer else ()
        types = ["shared" if number in shared else "full" for number in range(model.num_layers)]
        return super().write_config(model) | {"indexer_types": types}


def _shared_layers(config: Json, layers: int) -> list[int]:
    if config.get("indexer_types") is not None:
        return layers_listed_as(config, "indexer_types", layers, "shared", "full")
    if isinstance(pattern := config.get(key := "index_topk_pattern"), str):
        return layers_listed_as({key: list(pattern)}, key, layers, "S", "F")
    if pattern is not None:
        return layers_listed_as(config, key, layers, "shared", "full")
    period = max(count_in(config, "index_topk_freq", 1), 1)
    return layers_that_share_a_choice(layers, period, count_in(config, "index_skip_topk_offset", 2))
