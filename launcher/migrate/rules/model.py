"""Rules for the model and its weights."""

import posixpath

from launcher.migrate.draft import Migration, Missing, first_missing

_SHAPE_FLAGS = {
    "model.num_layers": "--num-layers",
    "model.hidden_size": "--hidden-size",
    "model.num_heads": "--num-attention-heads",
}
_STANDARD_SPECS = (
    "mindspeed_llm.tasks.models.spec.qwen3_spec",
    "megatron.core.models.gpt.gpt_layer_specs",
    "local",
)
_LLAMA3_SCALING = {
    "rope-scaling-factor": "factor",
    "low-freq-factor": "low_freq_factor",
    "high-freq-factor": "high_freq_factor",
    "original-max-position-embeddings": "original_max_positions",
}


def same_folder(first: object, second: object) -> bool:
    if isinstance(first, str) and isinstance(second, str):
        return posixpath.normpath(first) == posixpath.normpath(second)
    return first == second


def fill_weights(draft: Migration) -> None:
    load, is_huggingface = draft.flag("load"), draft.flag("enable-hf2mg-convert")
    draft.account(
        "unneeded",
        "new weights come with a new optimizer, from step 0",
        "finetune",
        "no-load-optim",
    )
    draft.account("unneeded", "there is no --load", "enable-hf2mg-convert")
    resumes = load is not None and same_folder(load, draft.flag("save"))
    if resumes and not is_huggingface and not draft.flag("finetune"):
        draft.account("unneeded", "the same run_dir resumes by itself", "load")
        draft.notes.append(
            "run_dir resumes from the launcher's own checkpoints only. To go on from a Megatron "
            "checkpoint in it, convert that to a Hugging Face folder and give it as model.path"
        )
        if draft.flag("no-load-optim"):
            draft.set("checkpoint.load_optimizer", False, "no-load-optim")
        load = None
    source = "load" if load is not None else "pretrained-checkpoint"
    if (load := draft.flag(source)) is None:
        return
    draft.pick("model", "hf")
    if is_huggingface:
        draft.set("model.path", load, source, "enable-hf2mg-convert")
        return
    # A path that isn't there yet lets `plan` work, and keeps training from starting at random.
    draft.set("model.path", load if isinstance(load, Missing) else f"{load.rstrip('/')}-hf")
    draft.comments["model.path"] = "the checkpoint, once converted to a Hugging Face folder"
    draft.account(
        "unsupported",
        "a Megatron checkpoint is not read. Convert it to a Hugging Face folder (with "
        "MindSpeed-LLM's convert_ckpt.py or Megatron Bridge), or take the folder that it came "
        "from, and give that as model.path. For new weights, take the flag out and migrate again",
        source,
    )


def fill_shape(draft: Migration) -> None:
    values = draft.values
    if not any(key in values for key in _SHAPE_FLAGS):
        if "model.path" in values:
            # The folder knows the shape, and Megatron's defaults would contradict it.
            for key in [key for key in values if key.startswith("model.") and "dropout" not in key]:
                if key != "model.path" and not draft.origins.get(key):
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
    hidden_size = values.get("model.hidden_size")
    if draft.flag("swiglu") and hidden_size is not None and "model.ffn_hidden_size" not in values:
        values["model.ffn_hidden_size"] = (
            first_missing(hidden_size) or hidden_size * 8 // 3 // 64 * 64
        )
        draft.comments["model.ffn_hidden_size"] = "Megatron's default under SwiGLU"
    if draft.flag("swiglu"):
        draft.set("model.activation", "swiglu")
        draft.account("unneeded", "--swiglu wins", "openai-gelu")


def fill_positions(draft: Migration) -> None:
    if draft.flag("use-rotary-position-embeddings"):
        draft.set("model.position_embedding", "rope")
    kind = draft.flag("rope-scaling-type")
    scaling_flags = ("rope-scaling-type", "use-rope-scaling")
    if kind == "llama3" or (kind is None and draft.flag("use-rope-scaling")):
        draft.set("model.rope_scaling.type", "llama3", *scaling_flags)
        # The two programs differ in their default factor.
        draft.values["model.rope_scaling.factor"] = 8.0 if kind is None else 1.0
        for flag, key in _LLAMA3_SCALING.items():
            if flag in draft.flags:
                draft.set(f"model.rope_scaling.{key}", draft.flag(flag), flag)
    elif kind is not None:
        draft.account("unsupported", "only llama3 is supported", *scaling_flags, *_LLAMA3_SCALING)
    else:
        draft.account("unneeded", "rope scaling is off", *_LLAMA3_SCALING)
        flag = "rotary-seq-len-interpolation-factor"
        if draft.flag(flag, default=1) == 1:
            draft.account("unneeded", "rope scaling is off", flag)
        else:
            draft.set("model.rope_scaling.type", "linear")
            draft.set("model.rope_scaling.factor", draft.flag(flag), flag)
    if draft.values.get("model.position_embedding") == "learned":
        draft.drop("positions are learned", "model.rope_", "megatron.rotary_")


def fill_experts(draft: Migration) -> None:
    balancing = "moe-router-load-balancing-type"
    weighting = ("moe-router-pre-softmax", "norm-topk-prob")
    if not draft.values.get("model.moe.num_experts"):
        draft.drop("the model has no experts", "model.moe.", "megatron.moe_")
        draft.account("unneeded", "the model has no experts", balancing, *weighting)
        return
    kind = draft.flag(balancing, default="aux_loss")
    softmax_first = draft.flag("moe-router-pre-softmax") or kind == "softmax_topk"
    normalize = bool(draft.flag("norm-topk-prob") or not softmax_first)
    draft.set("model.moe.normalize_top_k", normalize, *weighting)
    if kind == "aux_loss":
        draft.account("carried", "model.moe.aux_loss_coeff", balancing)
    elif kind in ("none", "softmax_topk"):
        draft.drop("this router has no balancing loss", "model.moe.aux_loss_coeff.")
        draft.set("model.moe.aux_loss_coeff", 0.0, balancing)
    elif kind in ("seq_aux_loss", "sinkhorn") or isinstance(kind, Missing):
        draft.set("megatron.moe_router_load_balancing_type", kind, balancing)
    else:
        draft.account("unsupported", "the router has no such variant", balancing)


def check_spec(draft: Migration) -> None:
    spec = draft.flag("spec")
    if isinstance(spec, list) and spec[0].partition(" ")[0] in _STANDARD_SPECS:
        draft.account("unneeded", "this spec equals the built-in layer", "spec")
    else:
        advice = "port it to a function that returns a layer spec, and name that in model.spec"
        draft.account("unsupported", advice, "spec")
