"""The batch, the optimizer, the schedule, and what is saved and logged."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher.files.hub import read_json
from launcher.migrate.draft import Migration
from launcher.migrate.llama_factory.arguments import Arguments
from launcher.options.values import get_key

ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_torch_npu_fused", "paged_adamw_32bit")
SCHEDULES = {
    "linear": "polynomial",
    "polynomial": "polynomial",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "const",
    "constant_with_warmup": "const",
}
# By schedule: our key for each entry of `lr_scheduler_kwargs`.
SCHEDULE_KEYS = {
    "polynomial": {"lr_end": "final_lr", "power": "power"},
    "cosine_with_min_lr": {"min_lr": "final_lr", "min_lr_rate": "final_lr_ratio"},
}
TRACKERS = ("tensorboard", "wandb", "mlflow", "swanlab")


def carry_batch(draft: Migration, given: Arguments, devices: int | None) -> None:
    if (count := devices or given.ray_num_workers) is None:
        count = 1
        reason = "LLaMA-Factory takes every device, and its batch grows with them. Give --devices N"
        draft.report("assumed", "one device", reason)
    if count > 1:
        draft.set("parallel.nproc", count, *["ray_num_workers"] * (devices is None))
    rows = given.per_device_train_batch_size
    draft.set("train.micro_batch_size", rows, "per_device_train_batch_size")
    total = rows * given.gradient_accumulation_steps * count
    draft.set("train.global_batch_size", total, "gradient_accumulation_steps")
    if given.max_steps > 0:
        draft.set("train.steps", given.max_steps, "max_steps")
    else:
        draft.set("train.epochs", given.num_train_epochs, "num_train_epochs")
    draft.set("train.seed", given.seed, "seed")
    precision = "bf16" if given.bf16 or given.pure_bf16 else "fp16" if given.fp16 else "fp32"
    draft.set("train.precision", precision, "bf16", "pure_bf16", "fp16")
    if not given.disable_gradient_checkpointing:
        comment = "LLaMA-Factory's default. none is faster"
        draft.set("train.recompute", "full", "disable_gradient_checkpointing", comment=comment)


def deepspeed_settings(given: Arguments, roots: Sequence[Path]) -> dict[str, Any] | None:
    """None without any, or if their file is not found."""
    if not isinstance(named := given.deepspeed, str):
        return named
    file = next((root / named for root in roots if os.path.isfile(root / named)), None)
    return None if file is None else read_json(file, "deepspeed")


def carry_deepspeed(draft: Migration, given: Arguments, settings: dict[str, Any] | None) -> None:
    if not given.deepspeed:
        return
    if settings is None:
        reason = "the file was not found, and is taken to set no optimizer or schedule"
        return draft.account("assumed", reason, "deepspeed")
    stage = get_key(settings, "zero_optimization.stage")
    if stage and "parallel.nproc" in draft.values:
        draft.set("parallel.distributed_optimizer", True, "deepspeed")
    if get_key(settings, "zero_optimization.offload_optimizer.device") == "cpu":
        draft.set("optimizer.offload", True, "deepspeed")
    if own := [name for name in ("optimizer", "scheduler") if name in settings]:
        draft.account("unsupported", f"its file has its own {' and '.join(own)}", "deepspeed")
    elif stage == 3:
        reason = "only the optimizer's state is sharded. parallel.tensor splits the weights"
        draft.account("harmless", reason, "deepspeed")


def carry_optimizer(draft: Migration, given: Arguments) -> None:
    draft.pick("optimizer", "adamw", "optim")
    if given.optim not in ADAMW:
        draft.account("unsupported", "AdamW with fp32 state stands in for it", "optim")
    draft.set("optimizer.lr", given.learning_rate, "learning_rate")
    draft.set("optimizer.betas", [given.adam_beta1, given.adam_beta2], "adam_beta1", "adam_beta2")
    draft.set("optimizer.eps", given.adam_epsilon, "adam_epsilon")
    draft.set("optimizer.weight_decay", given.weight_decay, "weight_decay")
    limit = given.max_grad_norm
    draft.set("optimizer.clip_grad", limit if limit > 0 else None, "max_grad_norm")


def carry_schedule(draft: Migration, given: Arguments) -> None:
    name = given.lr_scheduler_type
    draft.pick("schedule", SCHEDULES.get(name, "cosine"), "lr_scheduler_type")
    if name not in SCHEDULES:
        draft.account("unsupported", f"only {', '.join(SCHEDULES)} are", "lr_scheduler_type")
    keys, settings = SCHEDULE_KEYS.get(name, {}), given.lr_scheduler_kwargs or {}
    for theirs, value in (
        {"lr_end": 1e-7} | settings if name == "polynomial" else settings
    ).items():
        if theirs in keys:
            draft.set(f"schedule.{keys[theirs]}", value, "lr_scheduler_kwargs")
    if unknown := sorted(settings.keys() - keys.keys()):
        draft.account("unsupported", f"{unknown[0]} has no counterpart", "lr_scheduler_kwargs")

    warmup = given.warmup_steps or given.warmup_ratio or 0
    source = "warmup_steps" if given.warmup_steps else "warmup_ratio"
    if name == "constant" or not warmup:
        draft.set("schedule.warmup_steps", 0)
    elif warmup < 1 or source == "warmup_ratio":
        draft.set("schedule.warmup_fraction", warmup, source)
    else:
        draft.set("schedule.warmup_steps", int(warmup), source)


def carry_output(draft: Migration, given: Arguments) -> None:
    if given.output_dir:
        draft.set("run_dir", given.output_dir, "output_dir")
    if "logging_steps" in draft.flags:
        _carry_interval(draft, "logging.every", "logging_steps", given.logging_steps)
    _carry_interval(draft, "checkpoint.every", "save_steps", given.save_steps, given.save_strategy)
    draft.set("checkpoint.keep", given.save_total_limit or None, "save_total_limit")
    if given.eval_dataset or given.val_size:
        steps = given.eval_steps or given.logging_steps
        _carry_interval(draft, "train.eval_every", "eval_steps", steps, given.eval_strategy)
        if given.load_best_model_at_end:
            draft.set("checkpoint.keep_best", True, "load_best_model_at_end")
        if given.early_stopping_steps:
            draft.set("train.early_stop", given.early_stopping_steps, "early_stopping_steps")
    for tracker in TRACKERS:
        if tracker in given.report_to or (tracker == "swanlab" and given.use_swanlab):
            draft.set(f"logging.{tracker}", True, "report_to", "use_swanlab")
    if set(given.report_to) - {*TRACKERS, "none"}:
        draft.account("harmless", f"the trackers are {', '.join(TRACKERS)}", "report_to")


def _carry_interval(
    draft: Migration, key: str, name: str, steps: float, strategy: str = "steps"
) -> None:
    names = name, name.replace("_steps", "_strategy")
    if strategy == "no":
        draft.set(key, 0, names[1])
    elif strategy == "steps" and steps >= 1:
        draft.set(key, int(steps), *names)
    else:
        draft.account("harmless", f"{key} counts steps, and keeps its default", *names)
