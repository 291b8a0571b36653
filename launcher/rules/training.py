"""Rules for the run's length, its learning rate and its checkpoints."""

import math
from pathlib import Path

from launcher.errors import did_you_mean
from launcher.families.mup import MUP_GAIN, OPTIMIZERS_WITH_RULES
from launcher.options.schedule import DecayingOptions, SteppedOptions
from launcher.rules.draft import Draft
from launcher.store.manifest import BEST, behind_link, step_in_name

DEMO_STEPS = 600
INSTRUCTION_DEMO_STEPS = 200
EVAL_ROWS = 320
EVAL_BATCHES = 20


def fill_branch_length(draft: Draft) -> None:
    if (parent := draft.checkpoint.branch_from) and Path(parent).name == BEST:
        draft.set("checkpoint.branch_from", str(behind_link(Path(parent))))
    checkpoint, train, key = draft.checkpoint, draft.train, "checkpoint.branch_steps"
    if checkpoint.branch_steps is None:
        return
    if (start := step_in_name(Path(checkpoint.branch_from or ""))) is None:
        draft.refuse(key, "it needs checkpoint.branch_from=RUN_DIR/checkpoints/step_N")
    elif train.epochs is not None or train.tokens is not None:
        other = "train.tokens" if train.epochs is None else "train.epochs"
        draft.refuse(key, f"{other} is given too. Set one of them to null")
    elif train.steps not in (None, end := start + checkpoint.branch_steps):
        draft.refuse(key, f"it ends the run at step {end}, but train.steps is {train.steps}")
    else:
        draft.set("train.steps", end)


def fill_length(draft: Draft) -> None:
    lengths = ("train.steps", "train.epochs", "train.tokens")
    given = [key for key in lengths if draft.get(key) is not None]
    if len(given) > 1:
        draft.refuse(given[1], f"{given[0]} is given too. Set one of them to null")
    if "train.tokens" in given and draft.known("finetune.is_instruction_dataset"):
        draft.refuse(
            "train.tokens",
            "it is for plain text, as conversations vary in length. Give train.epochs or "
            "train.steps",
        )
    if given:
        return
    if draft.is_tiny and not draft.known("finetune.is_instruction_dataset"):
        draft.set("train.steps", DEMO_STEPS)
    elif draft.is_tiny and draft.dataset.name == "demo":
        draft.set("train.steps", INSTRUCTION_DEMO_STEPS)
    else:
        draft.set("train.epochs", 1.0)


def fill_evaluation(draft: Draft) -> None:
    """By default its rows do not follow the batch size, so that runs can be compared."""
    if draft.is_open("train.eval_batches"):
        draft.fill("train.eval_rows", EVAL_ROWS)
        draft.set("train.eval_batches", EVAL_BATCHES)
    elif draft.train.eval_rows is not None and draft.train.eval_batches != EVAL_BATCHES:
        draft.refuse("train.eval_rows", "train.eval_batches is given too. Set one of them to null")


def check_tasks(draft: Draft) -> None:
    train = draft.train
    if train.tasks and draft.known("train.eval_batches") == 0:
        draft.refuse("train.tasks", "train.eval_batches=0 turns every evaluation off")
    for key in () if train.tasks else train.task_keys:
        if getattr(train, key) is not type(train).model_fields[key].default:
            draft.refuse(f"train.{key}", "it needs train.tasks")


def fill_learning_rate(draft: Draft) -> None:
    if isinstance(draft.schedule, SteppedOptions) and (rates := draft.schedule.values):
        if not draft.is_open("optimizer.lr") and draft.optimizer.lr != rates[0]:
            draft.refuse(
                "optimizer.lr",
                "schedule.values already sets the learning rates. Leave optimizer.lr out, or use "
                "schedule.factors",
            )
        draft.set("optimizer.lr", rates[0])
    if not draft.is_open("optimizer.lr"):
        return
    hidden_size = draft.known("model.hidden_size")
    if draft.finetune.trains_adapters:
        rate = draft.optimizer.auto_lr("lora", hidden_size)
    else:
        hidden_size = draft.model.mup.base_hidden_size if draft.model.mup else hidden_size
        rate = draft.optimizer.auto_lr("pretrained" if draft.is_pretrained else "new", hidden_size)
    if (objective := draft.finetune.objective) and draft.is_pretrained:
        rate = float(f"{rate * objective.rate_share:.2g}")
    draft.set("optimizer.lr", rate)


def fill_schedule_end(draft: Draft) -> None:
    if isinstance(schedule := draft.schedule, DecayingOptions):
        has_no_final_rate = schedule.final_lr is None and schedule.final_lr_ratio is None
        draft.fill("schedule.ends_above_zero", has_no_final_rate)


def check_tuning(draft: Draft) -> None:
    """Fine-tuning needs weights to tune, and the tensors that it names."""
    finetune, model = draft.finetune, draft.model
    is_demo = draft.is_tiny and draft.dataset.name == "demo"
    if finetune.name != "none" and not (draft.is_pretrained or is_demo):
        on_bytes = " and read text as bytes" if draft.tokenizer.path is None else ""
        draft.warnings.append(
            f"finetune={finetune.name} will tune random weights{on_bytes}, as model={model.name} "
            "is only a shape. For a pretrained model, give its hub id or folder as model.path."
        )
    also_train = finetune.lora.also_train if finetune.lora else None
    is_dense = model.moe is None and not model.is_on_transformers
    if "router" in (also_train or ()) and draft.known("model.num_layers") and is_dense:
        draft.refuse("finetune.lora.also_train", "the model has no experts, and so no router")


def check_mup(draft: Draft) -> None:
    model, optimizer = draft.model, draft.optimizer
    if model.mup is None:
        return
    if "init_std" not in model.model_fields_set:
        # With 0.02, a narrow base starts so small that AdamW's best rate does not carry over.
        draft.set("model.init_std", MUP_GAIN / math.sqrt(model.mup.base_hidden_size))
    if optimizer.name not in OPTIMIZERS_WITH_RULES:
        known = ", ".join(OPTIMIZERS_WITH_RULES)
        draft.refuse("model.mup", f"µP has no rules for {optimizer.name}. Use one of {known}")
    if optimizer.l2_regularization or not getattr(optimizer, "adam_w_mode", True):
        key = "l2_regularization" if optimizer.l2_regularization else "adam_w_mode"
        draft.refuse(
            f"optimizer.{key}",
            "under model.mup, the strength of L2 would change with the width. Use decoupled "
            "weight decay",
        )
    if model.scale_embeddings:
        draft.refuse(
            "model.scale_embeddings",
            "this scale grows with the width, which breaks model.mup. Set it to false",
        )
    if model.path is not None:
        draft.refuse(
            "model.mup", "the weights of model.path were not trained with µP. Leave it out"
        )


def check_optimizer_batch(draft: Draft) -> None:
    optimizer, largest = draft.optimizer, draft.known("train.global_batch_size")
    smallest = min(draft.train.batch_sizes.sizes)
    for size in dict.fromkeys((largest, *draft.train.batch_sizes.sizes)):
        draft.problems += optimizer.batch_problems(size)
    rate = draft.known("optimizer.lr")
    draft.problems += draft.schedule.rate_problems(rate, optimizer.lr_scale, smallest)
    for group in optimizer.groups:
        key = "optimizer.groups.final_lr"
        peak = draft.schedule.peak_rate(rate, optimizer.lr_scale * group.lr_scale, smallest)
        if group.final_lr is not None and not isinstance(draft.schedule, DecayingOptions):
            draft.refuse(key, f"schedule={draft.schedule.name} has no final rate")
        elif group.final_lr is not None and group.final_lr > peak:
            draft.refuse(key, f"{group.final_lr:g} is above the group's peak rate, {peak:g}")


def check_loss_scale(draft: Draft) -> None:
    if draft.train.initial_loss_scale is not None and draft.train.effective_loss_scale != "auto":
        draft.refuse(
            "train.initial_loss_scale", "it needs train.precision=fp16 or train.loss_scale=auto"
        )


def fill_best(draft: Draft) -> None:
    checkpoint, train = draft.checkpoint, draft.train
    if draft.known("train.eval_batches") == 0 and train.early_stop:
        draft.refuse(
            "train.early_stop", "train.eval_batches=0 turns off the evaluations that it needs"
        )
    if train.early_stop and train.eval_every == 0:
        draft.refuse(
            "train.early_stop", "train.eval_every=0 evaluates only at the end. Set that above 0"
        )
    if not checkpoint.best_metric.startswith("val_") and not train.callbacks:
        draft.refuse("checkpoint.best_metric", "name a validation metric, such as val_loss")
    draft.fill("checkpoint.keep_best", draft.finetune.name != "none" or bool(train.early_stop))


def check_checkpoint(draft: Draft) -> None:
    if draft.checkpoint.init_weights == "ema" and draft.checkpoint.init_from is None:
        draft.refuse("checkpoint.init_weights", "it needs checkpoint.init_from")
    keys = [*Draft.__annotations__, *draft.keys()]
    for key in draft.checkpoint.allow_changes:
        section, *rest = key.split(".")
        # The checkpoint may hold keys of another optimizer or schedule than this run's.
        is_open = section in ("megatron", "optimizer", "schedule")
        if not is_open and ".".join([section, *rest[:1]]) not in keys:
            if section in keys:
                draft.get(section)  # An invalid section has no keys to judge by.
            hint = did_you_mean(key, keys)
            draft.problems.append(f"checkpoint.allow_changes: there is no key {key}.{hint}")
