"""Checks that the model's shape can be built, and that each of its keys has an effect."""

from launcher.families.registry import FAMILIES
from launcher.options.blocks import BIAS_UPDATE_RATE, MoeOptions, RopeScaling
from launcher.rules.draft import Draft

# The keys of `rope_scaling` that only some methods read. Release 0.1 let llama3's pass, so
# those are only warned of.
ROPE_METHODS = {
    **dict.fromkeys(("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"), ("yarn",)),
    **dict.fromkeys(("short_factors", "long_factors"), ("longrope",)),
    "attention_factor": ("yarn", "longrope"),
}


def check_shape(draft: Draft) -> None:
    model = draft.model
    draft.require_multiple(
        "model.num_heads", draft.known("model.num_query_groups"), "model.num_query_groups"
    )
    if model.bias and not model.qkv_bias:
        draft.refuse("model.qkv_bias", "model.bias puts a bias in every layer. Set it to null")
    if model.activation_limit is not None and model.activation != "clamped_swiglu":
        draft.refuse("model.activation_limit", "it needs model.activation=clamped_swiglu")


def check_layer_types(draft: Draft) -> None:
    model, types = draft.model, draft.model.layer_pattern
    if "sliding" in types and model.sliding_window is None:
        draft.refuse("model.layer_types", "sliding layers need model.sliding_window")
    for key, needed in (
        ("sliding_window", "sliding"),
        ("sliding_rope_theta", "sliding"),
        ("delta_net", "linear"),
    ):
        if getattr(model, key) is not None and needed not in types:
            draft.refuse(f"model.{key}", f"it needs a {needed} layer in model.layer_types")
    layers = draft.known("model.num_layers")
    for unused in sorted(set(types) - set(types[:layers])):
        draft.warnings.append(
            f"model.layer_types: the model has no {unused} layer, as its {layers} layer(s) "
            "end before the pattern reaches one."
        )
    if model.delta_net is not None:
        key_heads = draft.known("model.delta_net.num_key_heads")
        draft.require_multiple("model.delta_net.num_value_heads", key_heads, "its num_key_heads")


def check_latent_attention(draft: Draft) -> None:
    model = draft.model
    if model.latent_attention is None:
        return
    needs = {
        "num_query_groups": draft.known("model.num_heads"),
        "position_embedding": "rope",
        **({} if model.rope_fraction is None else {"rope_fraction": 1}),
        **dict.fromkeys(("bias", "qkv_bias", "qk_norm", "attention_gate"), False),
    }
    for key, value in needs.items():
        if draft.known(f"model.{key}") != value:
            wanted = str(value).lower()
            draft.refuse(f"model.{key}", f"latent attention needs model.{key}={wanted}")
    if draft.known("model.latent_attention.rope_head_size") > model.head_size:
        message = f"it must not exceed model.head_size, which is {model.head_size}"
        draft.refuse("model.latent_attention.rope_head_size", message)


def check_indexer(draft: Draft) -> None:
    model = draft.model
    if (indexer := model.indexer) is None:
        return
    if model.latent_attention is None:
        draft.refuse("model.indexer", "it needs model.latent_attention")
    elif indexer.head_size < (turned := draft.known("model.latent_attention.rope_head_size")):
        draft.refuse(
            "model.indexer.head_size",
            f"it must be at least model.latent_attention.rope_head_size ({turned})",
        )
    for key in ("sliding_window", "attention_soft_cap", "attention_sinks", "attention_dropout"):
        if getattr(model, key):
            draft.refuse(f"model.{key}", "sparse attention (model.indexer) does not support it")
    layers, shared = draft.known("model.num_layers"), indexer.shared_layers
    attending = [number for number in range(layers) if model.layer_type(number) != "linear"]
    if not attending:
        draft.refuse("model.indexer", "it needs a full layer in model.layer_types")
    elif not set(shared) <= set(attending[1:]):
        message = (
            f"list only full-attention layers up to {layers - 1}, and not the first, which needs "
            "its own indexer"
        )
        draft.refuse("model.indexer.shared_layers", message)
    if indexer.loss_weight and draft.finetune.trains_adapters:
        draft.refuse("model.indexer.loss_weight", "LoRA leaves the indexer frozen. Set it to 0")
    if draft.parallel.exchanges_heads:
        draft.refuse("parallel.context_algorithm", "sparse attention needs all_gather")


def check_gemma4(draft: Draft) -> None:
    model = draft.model
    if (options := model.gemma4) is None:
        return
    family = FAMILIES.get(model.family or "")
    if family is None or not any(key.startswith("gemma4.") for key in family.variable_keys):
        draft.refuse("model.gemma4", "it needs model.family=gemma4_text")
        return
    for key in ("latent_attention", "delta_net", "attention_gate"):
        if getattr(model, key):
            draft.refuse(f"model.{key}", "Gemma 4's attention does not support it")
    if groups := options.full_num_query_groups:
        draft.require_multiple("model.num_heads", groups, "model.gemma4.full_num_query_groups")
    if (options.full_head_size or 0) % 2:
        draft.refuse(
            "model.gemma4.full_head_size", "it must be even, as RoPE rotates pairs of dimensions"
        )
    types = [model.layer_type(number) for number in range(draft.known("model.num_layers"))]
    if alone := set(types) - set(types[: max(0, len(types) - options.shared_layers)]):
        draft.refuse(
            "model.gemma4.shared_layers",
            f"no earlier {min(alone)} layer is left to take keys and values from. Lower it",
        )
    if options.double_wide_mlp and not options.shared_layers:
        draft.warnings.append("model.gemma4.double_wide_mlp has no effect without shared_layers.")
    if model.num_mtp_layers and (options.shared_layers or options.layer_embedding_size):
        draft.refuse(
            "model.mtp",
            "it does not work with model.gemma4.shared_layers or model.gemma4.layer_embedding_size",
        )


def check_experts(draft: Draft) -> None:
    if (moe := draft.model.moe) is None:
        return
    experts, layers = draft.known("model.moe.num_experts"), draft.known("model.num_layers")
    if moe.top_k > experts:
        draft.refuse("model.moe.top_k", f"there are only {experts} experts")
    elif draft.require_multiple("model.moe.num_experts", moe.num_groups, "model.moe.num_groups"):
        _check_groups(draft, moe, experts // moe.num_groups)
    if moe.top_k == 1 and moe.normalize_top_k:
        draft.refuse(
            "model.moe.normalize_top_k",
            "with top_k=1 the router would get no gradient. Set it to false",
        )
    if set(moe.dense_layers) >= set(range(layers)):
        draft.refuse("model.moe.dense_layers", f"none of the {layers} layer(s) would have experts")
    elif max(moe.dense_layers, default=0) >= layers:
        draft.refuse("model.moe.dense_layers", f"the layers are numbered from 0 to {layers - 1}")
    if moe.shared_gate and moe.shared_ffn_hidden_size is None:
        draft.refuse("model.moe.shared_gate", "it needs model.moe.shared_ffn_hidden_size")
    if not moe.balancing_bias and draft.known("model.moe.bias_update_rate") != BIAS_UPDATE_RATE:
        draft.refuse("model.moe.bias_update_rate", "it needs model.moe.balancing_bias=true")


def _check_groups(draft: Draft, moe: MoeOptions, group_size: int) -> None:
    groups, chosen = moe.num_groups, moe.top_groups
    if chosen > groups:
        draft.refuse("model.moe.top_groups", f"model.moe.num_groups is only {groups}")
    elif moe.top_k > chosen * group_size:
        message = f"{chosen} group(s) of {group_size} experts are too few for model.moe.top_k"
        draft.refuse("model.moe.top_groups", message)
    elif groups > 1 and moe.group_score_experts > group_size:
        draft.refuse("model.moe.group_score_experts", f"a group has only {group_size} expert(s)")
    elif groups == 1 and draft.is_changed("model.moe.group_score_experts"):
        draft.refuse("model.moe.group_score_experts", "it needs model.moe.num_groups above 1")
    elif chosen == groups > 1:
        draft.warnings.append("model.moe.num_groups has no effect: top_groups keeps them all.")


def check_rope(draft: Draft) -> None:
    model = draft.model
    if model.query_growth is not None:
        is_plain = not (model.latent_attention or model.sliding_rope_theta or model.rope_layers)
        if not (model.rope_scaling and model.rope_fraction == 1 and is_plain):
            message = (
                "it needs model.rope_scaling and model.rope_fraction=1, and no "
                "model.latent_attention, model.sliding_rope_theta or model.rope_layers"
            )
            draft.refuse("model.query_growth", message)
    if draft.known("model.position_embedding") != "rope":
        for key in (
            "rope_theta",
            "rope_fraction",
            "rope_scaling",
            "rope_layers",
            "sliding_rope_theta",
        ):
            if getattr(model, key) is not None:
                draft.refuse(f"model.{key}", "it has no effect on learned positions")
        return
    key = "model.head_size" if draft.known("model.rope_fraction") == 1 else "model.rope_fraction"
    if model.latent_attention is not None:
        key = "model.latent_attention.rope_head_size"
    draft.known(key)
    draft.known("model.head_size")
    if (turned := model.rope_width) == 0 or turned % 2:
        draft.refuse(
            key,
            f"RoPE would rotate {turned} dimensions of each head, but needs an even number above 0",
        )
    elif model.rope_scaling is not None:
        _check_scaling(draft, model.rope_scaling, turned // 2)
        _warn_of_unread_scaling(draft, model.rope_scaling)


def _check_scaling(draft: Draft, scaling: RopeScaling, pairs: int) -> None:
    def refuse(name: str, message: str) -> None:
        draft.refuse(f"model.rope_scaling.{name}", message)

    for name, methods in ROPE_METHODS.items():
        if scaling.type not in methods and draft.is_changed(f"model.rope_scaling.{name}"):
            refuse(name, f"it needs model.rope_scaling.type={' or '.join(methods)}")
    if scaling.high_freq_factor <= scaling.low_freq_factor:
        refuse("high_freq_factor", "it must exceed low_freq_factor")
    if scaling.beta_fast < scaling.beta_slow:
        refuse("beta_fast", "it must not be below beta_slow")
    if scaling.type == "yarn" and draft.known("model.rope_theta") <= 1:
        draft.refuse("model.rope_theta", "yarn needs a base above 1")
    if scaling.type == "longrope":
        if scaling.original_max_positions == 1:
            refuse("original_max_positions", "longrope needs more than 1")
        for name in ("short_factors", "long_factors"):
            if len(getattr(scaling, name) or ()) != pairs:
                refuse(
                    name, f"give {pairs} numbers, one for each pair of dimensions that RoPE rotates"
                )


def _warn_of_unread_scaling(draft: Draft, scaling: RopeScaling) -> None:
    needs: dict[str, str] = {}
    if scaling.type != "llama3":
        needs |= dict.fromkeys(("low_freq_factor", "high_freq_factor"), "type=llama3")
    if scaling.type == "linear":
        needs["original_max_positions"] = "another type than linear"
    # As in transformers, the amplitude is the ratio of the two temperatures, or takes neither.
    if scaling.attention_factor is not None or not (scaling.mscale and scaling.mscale_all_dim):
        needs["mscale"] = "mscale_all_dim, and no attention_factor"
        if draft.model.latent_attention is None:
            needs["mscale_all_dim"] = "latent attention, or mscale and no attention_factor"
    for name, need in needs.items():
        if draft.is_changed(key := f"model.rope_scaling.{name}"):
            draft.warnings.append(f"{key} has no effect: it needs {need}.")
