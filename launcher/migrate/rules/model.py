"""Rules for the model's shape, its MLP and its layer spec."""

from launcher.migrate.draft import Migration, Missing, first_missing

_SHAPE_FLAGS = {
    "model.num_layers": "--num-layers",
    "model.hidden_size": "--hidden-size",
    "model.num_heads": "--num-attention-heads",
}
_MEGATRON_SPECS = ("megatron.core.models.gpt.gpt_layer_specs", "local")
_MINDSPEED_SPECS = "mindspeed_llm.tasks.models.spec."
# Those of MindSpeed-LLM's specs whose layers the other rules build from the flags.
_BUILT_IN_SPECS = (
    "qwen3_spec",
    "bailing_spec",
    "deepseek_spec",
    "gemma2_spec",
    "qwen3_next_spec",
    "minimax_spec",
)
_CLAMPING = ("quick-geglu", "glu-linear-offset", "activation-func-clamp-value")


def spec_name(draft: Migration) -> str | None:
    """The module of --spec, with MindSpeed-LLM's package left off."""
    spec = draft.flag("spec")
    if not isinstance(spec, list):
        return None
    return str(spec[0]).partition(" ")[0].removeprefix(_MINDSPEED_SPECS)


def fill_shape(draft: Migration) -> None:
    values = draft.values
    has_weights = "model.path" in values or "checkpoint.init_from" in values
    if not any(key in values for key in _SHAPE_FLAGS):
        if has_weights:
            # The folder knows the shape, and Megatron's defaults would contradict it.
            for key in [key for key in values if key.startswith("model.") and "dropout" not in key]:
                if key != "model.path" and not draft.origins.get(key) and ".moe." not in key:
                    del values[key]
        else:
            draft.notes.append("The script gives no model shape, so the tiny model's is used")
    else:
        if "model.path" not in values:
            values["model.name"] = "migrated"
        for key, flag in _SHAPE_FLAGS.items():
            values.setdefault(key, Missing(f"the script has no {flag}"))
    if draft.flag("group-query-attention"):
        groups = draft.flag("num-query-groups", default=1)
        draft.set("model.num_query_groups", groups, "group-query-attention", "num-query-groups")
    else:
        draft.account(
            "unneeded", "it did nothing without --group-query-attention", "num-query-groups"
        )


def fill_mlp(draft: Migration) -> None:
    values, hidden_size = draft.values, draft.values.get("model.hidden_size")
    if draft.flag("swiglu") and hidden_size is not None and "model.ffn_hidden_size" not in values:
        size = first_missing(hidden_size) or hidden_size * 8 // 3 // 64 * 64
        draft.set("model.ffn_hidden_size", size, comment="Megatron's default under SwiGLU")
    if draft.flag("gelu-tanh"):
        draft.set("model.activation", "geglu", "gelu-tanh")
        draft.account("unneeded", "--gelu-tanh wins", "swiglu", "openai-gelu")
    elif draft.flag("swiglu"):
        draft.set("model.activation", "swiglu")
        draft.account("unneeded", "--swiglu wins", "openai-gelu")
    is_quick, offset, limit = (draft.flag(name) for name in _CLAMPING)
    if is_quick and offset == 1 and limit:
        draft.set("model.activation", "clamped_swiglu", *_CLAMPING)
        draft.set("model.activation_limit", limit, _CLAMPING[2])
    elif is_quick or offset or limit:
        reason = "they are built in together only, as in gpt-oss: with an offset of 1 and a limit"
        draft.account("unsupported", reason, *_CLAMPING)
    else:
        draft.account("unneeded", "at this value it does nothing", *_CLAMPING)


def check_spec(draft: Migration) -> None:
    name = spec_name(draft)
    if name in (*_MEGATRON_SPECS, *_BUILT_IN_SPECS):
        draft.account("unneeded", "the built-in layers equal this spec's", "spec")
    else:
        advice = "port it to a function that returns a layer spec, and name that in model.spec"
        draft.account("unsupported", advice, "spec")
    if name == "minimax_spec" and draft.flag("qk-layernorm"):
        draft.drop("this spec norms all heads as one", "model.qk_norm.")
        draft.set("model.family", "minimax_m2", "spec", "qk-layernorm")
    if name == "gemma2_spec" and draft.flag("post-norm"):
        draft.set("model.post_norms", True, "post-norm")
    else:
        draft.account("unsupported", "it needs Gemma 2's --spec", "post-norm")


def fill_multi_token_prediction(draft: Migration) -> None:
    if not draft.values.get("model.mtp.num_layers"):
        draft.drop("no layer predicts further ahead", "model.mtp.")
    elif draft.is_mindspeed:
        draft.notes.append(
            "Multi-token prediction reads the hidden state after the final norm, as in Megatron. "
            "MindSpeed-LLM reads it before"
        )
