"""Rules for the optimizer, the schedule, precision and logging."""

import math
from operator import truediv
from typing import Any

from launcher.migrate.draft import Migration, Missing, computed, first_missing
from launcher.migrate.rules.batch import in_steps
from launcher.options.optimizer import optimizer_options_class

_OPTIMIZERS = {
    "adam": "adamw",
    "adamw": "adamw",
    "sgd": "sgd",
    "lars": "lars",
    "rmsprop": "rmsprop",
    "muon": "muon",
    "dist_muon": "muon",
}
_ADAM_KINDS = {
    "fused_adamw": "adamw",
    "fused_torch_adamw": "adamw",
    "fused_ema_adamw": "fused_ema_adamw",
}
_SCHEDULES = {"constant": "const", "cosine": "cosine", "linear": "polynomial", "wsd": "wsd"}
_WARMUP = ("lr-warmup-fraction", "lr-warmup-iters", "lr-warmup-samples")
_DECAY = ("lr-decay-iters", "lr-decay-samples")
_WSD = ("lr-wsd-decay-iters", "lr-wsd-decay-samples", "lr-wsd-decay-style")
_WANDB = {
    "wandb-project": "WANDB_PROJECT",
    "wandb-exp-name": "WANDB_NAME",
    "wandb-entity": "WANDB_ENTITY",
}


def fill_optimizer(draft: Migration) -> None:
    kind, selection = draft.flag("optimizer", default="adam"), draft.flag("optimizer-selection")
    name = _OPTIMIZERS.get(str(kind).lower(), "adamw")
    if name == "adamw":
        name = _ADAM_KINDS.get(selection, name)
    draft.pick("optimizer", name, "optimizer", "optimizer-selection")
    if str(kind).lower() not in _OPTIMIZERS:
        draft.account("unsupported", f"the optimizers are {', '.join(_OPTIMIZERS)}", "optimizer")
    if selection is not None and selection not in _ADAM_KINDS:
        draft.account(
            "unsupported", f"the choices are {', '.join(_ADAM_KINDS)}", "optimizer-selection"
        )
    betas = [draft.flag("adam-beta1", default=0.9), draft.flag("adam-beta2", default=0.999)]
    draft.set("optimizer.betas", first_missing(*betas) or betas, "adam-beta1", "adam-beta2")
    if name == "sgd":
        draft.values["optimizer.decay_biases_and_norms"] = False
        draft.report(
            "unsupported",
            "--optimizer sgd",
            "our SGD keeps the rate inside the velocity and decouples the weight decay, so it "
            "equals Megatron's only at a constant rate without decay",
        )
    if name != "fused_ema_adamw":  # the others would start an EMA that the script never kept
        draft.drop("only fused_ema_adamw read it", "optimizer.ema_decay.")
    fields = optimizer_options_class(name).model_fields
    for key in [key for key in draft.values if key.startswith("optimizer.")]:
        if key.removeprefix("optimizer.") not in fields:
            draft.drop(f"{name} does not use it", f"{key}.")
    if "optimizer.lr" not in draft.values:
        draft.notes.append("The script has no --lr, so the launcher picks the rate")


def fill_muon(draft: Migration) -> None:
    nesterov = ("muon-nesterov", "muon-use-nesterov")
    extra_scale, blocks = "muon-extra-scale-factor", "muon-tp-mode"
    if draft.groups["optimizer"] != "muon":
        flags = ("muon-momentum", *nesterov, extra_scale, blocks)
        draft.account("unneeded", "the optimizer is not Muon", *flags)
        return
    draft.drop("Muon reads its own flags", "optimizer.momentum.", "optimizer.nesterov.")
    momentum = draft.flag("muon-momentum", default=0.95 if draft.is_mindspeed else 0.9)
    draft.set("optimizer.momentum", momentum, "muon-momentum")
    draft.set("optimizer.nesterov", bool(draft.flag(*nesterov)), *nesterov)
    scale = {1: "spectral", 0.2: "match_rms_adamw"}.get(draft.flag(extra_scale, default=1))
    draft.set("optimizer.scale", scale or "spectral", extra_scale)
    if scale is None:
        draft.account("unsupported", "the factors are 1 and 0.2", extra_scale)
    draft.account("unneeded", "a matrix is orthogonalized whole, in every layout", blocks)
    is_split = draft.values.get("parallel.tensor", 1) != 1
    if is_split and draft.flag(blocks, default="blockwise") == "blockwise":
        draft.notes.append("Muon takes whole matrices, and not each tensor rank's block")
    if "model.moe.num_experts" in draft.values:
        draft.notes.append("Routers get AdamW, where Megatron gives them Muon")


def fill_schedule(draft: Migration) -> None:
    style = draft.flag("lr-decay-style", default="linear")
    name = _SCHEDULES.get(str(style).lower(), "const")
    draft.pick("schedule", name, "lr-decay-style")
    if str(style).lower() not in _SCHEDULES:
        draft.account(
            "unsupported", "the styles are constant, linear, cosine and WSD", "lr-decay-style"
        )
    end: Any = in_steps(draft, *_DECAY)
    end = draft.values.get("train.steps") if end is None else end
    fraction = draft.flag("lr-warmup-fraction")
    if fraction is not None and draft.flag(*_DECAY) is None and not isinstance(end, int):
        draft.set("schedule.warmup_fraction", fraction, *_WARMUP)
        warmup: Any = Missing("it depends on the run's length")
    else:
        if fraction is None:
            warmup = in_steps(draft, *_WARMUP[1:]) or 0
        else:
            warmup = first_missing(fraction, end) or fraction * end
        warmup = first_missing(warmup) or round(warmup)
        draft.set("schedule.warmup_steps", warmup, *_WARMUP)
    draft.account("unneeded", "it applies to WSD only", *_WSD)
    if name == "const":
        draft.drop("the rate is constant", "schedule.final_lr.")
        draft.account("unneeded", "the rate is constant", *_DECAY)
        return
    # With the run's length open, the launcher's default stands: the decay ends with the run.
    length = None
    if draft.flag(*_DECAY) is not None or (isinstance(end, int) and isinstance(warmup, int)):
        length = first_missing(end, warmup) or max(round(end) - warmup, 1)
    if name == "wsd":
        last: Any = _last_steps(draft) or Missing("the script has no --lr-wsd-decay-iters")
        last = first_missing(last) or round(last)
        draft.set("schedule.decay_steps", last, *_WSD[:2])
        draft.set("schedule.decay_shape", draft.flag(_WSD[2], default="exponential"), _WSD[2])
        if length is not None:
            draft.set(
                "schedule.stable_steps", first_missing(length, last) or length - last, *_DECAY
            )
    elif length is not None:
        draft.set("schedule.decay_steps", length, *_DECAY, comment="after the warm-up")


def _last_steps(draft: Migration) -> Any:
    """WSD's decay ends the run, when the batch has its full size."""
    if _WSD[0] in draft.flags or _WSD[1] not in draft.flags:
        return draft.flag(_WSD[0])
    batch = draft.values.get("train.global_batch_size") or Missing("the script has no batch size")
    return computed(truediv, draft.flag(_WSD[1]), batch)


def fill_embedding_rate(draft: Migration) -> None:
    rate, base = draft.flag("decoupled-lr"), draft.values.get("optimizer.lr")
    if rate is None or not base or first_missing(rate, base):
        return
    group = {"match": "word_embeddings|output_layer", "lr_scale": rate / base}
    draft.set("optimizer.groups", [group], "decoupled-lr", "decoupled-min-lr")
    floor = draft.values.get("schedule.final_lr", 0)
    wanted = draft.flag("decoupled-min-lr", default=floor)
    if draft.groups["schedule"] == "const":
        return
    if missing := first_missing(floor, wanted):
        draft.set("optimizer.groups", missing)
    elif not math.isclose(floor * rate / base, wanted):
        group["final_lr"] = wanted


def fill_precision_and_memory(draft: Migration) -> None:
    values = draft.values
    if draft.flag("fp16") and draft.flag("bf16"):
        draft.report("unsupported", "--fp16 with --bf16", "give one of them")
    if draft.flag("fp8-format") and values["train.precision"] == "bf16":
        draft.set("train.precision", "fp8", "fp8-format")
    else:
        draft.account("unsupported", "FP8 goes with --bf16", "fp8-format")
    if values.get("train.loss_scale") == 0:
        draft.drop("0 is a dynamic scale, the default under fp16", "train.loss_scale.")
    if values["train.precision"] != "fp16" or "train.loss_scale" in values:
        draft.drop("no dynamic loss scale is used", "train.initial_loss_scale.")
    if values.get("train.recompute") != "full":
        keys = ("megatron.recompute_method.", "megatron.recompute_num_layers.")
        draft.drop("it applies to full recomputation only", *keys)
    if values.get("train.recompute") != "selective":
        draft.drop("it applies to selective recomputation only", "megatron.recompute_modules.")
    if values["train.eval_batches"] == 0:
        draft.drop("nothing is evaluated", "train.eval_every.")


def fill_logging(draft: Migration) -> None:
    if "save-interval" in draft.flags:
        draft.set("checkpoint.keep", None, comment="all, as Megatron does")
    if "tensorboard-dir" in draft.flags:
        draft.set("logging.tensorboard", True, "tensorboard-dir")
    if not draft.flag("wandb-project", "use-wandb"):
        draft.account("unneeded", "there is no --wandb-project", *_WANDB)
        return
    draft.set("logging.wandb", True, "use-wandb")
    for flag, variable in _WANDB.items():
        draft.carry(f"env.{variable}", flag)


def fill_profile(draft: Migration) -> None:
    flags = ("profile-step-start", "profile-step-end", "profile-ranks")
    if not draft.flag("profile"):
        draft.account("unneeded", "there is no --profile", *flags)
        return
    # Megatron numbers these steps from 0 and MindSpeed-LLM from 1. Both leave the last one out.
    shift = 0 if draft.is_mindspeed else 1
    bounds = draft.flag(flags[0], default=10), draft.flag(flags[1], default=12)
    steps = computed(lambda start, end: [start + shift, end - 1 + shift], *bounds)
    draft.set("logging.profile", steps, "profile", *flags[:2])
    if (ranks := draft.flag(flags[2])) is not None:
        draft.set("logging.profile_ranks", computed(_profiled_ranks, ranks), flags[2])


def _profiled_ranks(words: list[str]) -> Any:
    return (
        "all"
        if words == ["-1"]
        else [int(w) if w.isdecimal() and len(w) < 10 else w for w in words]
    )
