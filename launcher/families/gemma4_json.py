"""What Gemma 4's config.json says beyond the family's tables."""

from launcher.errors import UserError
from launcher.families.family import Json
from launcher.families.layer_lists import (
    count_in,
    read_layer_types,
    shortest_pattern,
    write_windows,
)
from launcher.families.rope_json import with_sliding_rope_apart
from launcher.options.blocks import Gemma4Options
from launcher.options.model import ModelOptions

SHARE = "partial_rotary_factor"
USUAL_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, SHARE: 0.25},
}


def with_one_rope(config: Json) -> Json:
    """That of the full layers, as a plain one. The share that it turns is `full_rope_share`."""
    ropes = config.get("rope_parameters") or USUAL_ROPES
    if not isinstance(ropes, dict) or config.get("rope_scaling"):
        raise UserError("rope is supported only as rope_parameters for each type of layer")
    config = with_sliding_rope_apart(
        config | {"rope_parameters": ropes, "rope_local_base_freq": 1e4}
    )
    full = config["rope_parameters"]
    method = full.get("rope_type", "default")
    if method not in ("default", "proportional") or full.get("factor", 1) != 1:
        raise UserError(
            "rope_parameters.full_attention is supported only as default or proportional, "
            "without a factor"
        )
    return config | {
        "rope_parameters": {"rope_theta": full.get("rope_theta", 1e6)},
        "full_rope_share": full.get(SHARE, 1.0) if method == "proportional" else 1.0,
    }


def read_gemma4(config: Json, shape: Json) -> Json:
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise UserError("use_bidirectional_attention is supported only for images")
    has_table = shape["gemma4"]["layer_embedding_size"]
    if has_table and config.get("vocab_size_per_layer_input", 262144) != shape["vocab_size"]:
        raise UserError("vocab_size_per_layer_input must equal vocab_size")
    types = _layer_types(config, shape)
    head_size, groups = _full_heads(config, shape, types)
    changes = {
        "gemma4.full_head_size": head_size,
        "gemma4.full_num_query_groups": groups,
        "gemma4.full_rope_share": config["full_rope_share"],
    }
    if "sliding" in types:
        changes["layer_types"] = shortest_pattern(types)
        changes["sliding_rope_theta"] = config["rope_local_base_freq"]
    else:
        changes["sliding_window"] = None
    if not config.get("enable_moe_block"):
        return changes
    return changes | {
        "moe.num_experts": count_in(config, "num_experts", 0, least=1),
        "moe.top_k": count_in(config, "top_k_experts", 0, least=1),
        "moe.ffn_hidden_size": count_in(config, "moe_intermediate_size", 0, least=1),
        "moe.aux_loss_coeff": 0.0,
    }


def _layer_types(config: Json, shape: Json) -> list[str]:
    """transformers makes the last layer a full one, whatever config.json says."""
    read = read_layer_types(config, shape, "sliding", lambda number: (number + 1) % 6)
    pattern = read.get("layer_types", ("full",))
    return [*(pattern[n % len(pattern)] for n in range(shape["num_layers"] - 1)), "full"]


def _full_heads(config: Json, shape: Json, types: list[str]) -> tuple[int, int | None]:
    """The full layers' head size and key heads. transformers now saves them layer by layer."""
    if "per_layer_config" not in config:
        has_own_groups = shape["gemma4"]["keys_are_values"]
        groups = config.get("num_global_key_value_heads") if has_own_groups else None
        return config.get("global_head_dim", 512), groups or shape["num_query_groups"]
    listed = config["per_layer_config"] or {}
    if not isinstance(listed, dict) or not all(str(number).isdecimal() for number in listed):
        raise UserError("per_layer_config must be an object with layers' numbers for keys")
    by_layer = {int(number): own for number, own in listed.items() if own}
    full = by_layer.get(len(types) - 1, {})
    expected = {number: full for number, kind in enumerate(types) if kind == "full" and full}
    if by_layer != expected or not isinstance(full, dict) or full.keys() - _full_keys(0, 0):
        raise UserError(
            "per_layer_config is supported only as one head_dim and num_key_value_heads for all "
            "full layers"
        )
    usual = _full_keys(shape["head_size"], shape["num_query_groups"])
    return (usual | full)["head_dim"], (usual | full)["num_key_value_heads"]


def _full_keys(head_size: int, groups: int) -> Json:
    return {"head_dim": head_size, "num_key_value_heads": groups}


def write_gemma4(model: ModelOptions, options: Gemma4Options) -> Json:
    head_size = options.full_head_size or model.head_size
    groups = options.full_num_query_groups or model.num_query_groups
    full_layers = (n for n in range(model.num_layers) if model.layer_type(n) == "full")
    local, moe = model.sliding_rope_theta or model.rope_theta, model.moe
    full_rope = {"rope_theta": model.rope_theta, SHARE: options.full_rope_share}
    return {
        **write_windows(model),
        "rope_parameters": {
            "sliding_attention": USUAL_ROPES["sliding_attention"] | {"rope_theta": local},
            "full_attention": USUAL_ROPES["full_attention"] | full_rope,
        },
        "per_layer_config": {str(n): _full_keys(head_size, groups) for n in full_layers},
        # The same as the published files say it.
        "global_head_dim": head_size,
        "num_global_key_value_heads": groups,
        "vocab_size_per_layer_input": model.vocab_size,
        "enable_moe_block": moe is not None,
        "num_experts": moe and moe.num_experts,
        "top_k_experts": moe and moe.top_k,
        "moe_intermediate_size": moe and moe.ffn_hidden_size,
    }
