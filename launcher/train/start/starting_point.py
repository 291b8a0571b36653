"""Where a run stands as it starts, and whether its checkpoint fits the data of today."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.migration import StoredConfig
from launcher.data.batches.loader import Data
from launcher.data.batches.order import Order
from launcher.data.batches.positions import Bookmark
from launcher.data.tokenizing.notes import LABELS_VERSION
from launcher.errors import UserError
from launcher.families.registry import plugin_of
from launcher.options.batch_sizes import BatchSizes
from launcher.options.traits import FREE_ON_RESUME
from launcher.options.values import Values, differences, is_under
from launcher.schema import Config, keys_with
from launcher.store.tensors import CheckpointReader
from launcher.train.best import start_anew
from launcher.train.start.same_data import (
    changed_inputs,
    input_digests,
    keys_lacking_consent,
    what_changed,
)
from launcher.train.state.progress import Progress

# Other content there shows by itself.
PLACES = ("dataset.path", "dataset.val_path", "model.path")
# What an evaluation's best metric depends on, beside the weights and the data.
MEASURING = (
    *("checkpoint.best_metric", "checkpoint.best_mode", "train.eval_rows", "train.eval_batches"),
    *("train.loss", "finetune", "dataset.seq_length"),
)

log = logging.getLogger(__name__)


def starting_point(
    config: Config,
    data: Data,
    digests: dict[str, str],
    checkpoint: CheckpointReader | None,
    position: dict[str, Any] | None,
) -> Progress:
    """Moves `data` to `position`, which is the checkpoint's `saved_position`."""
    plugin = plugin_of(config.model.family)
    if checkpoint is None or position is None:
        return Progress(
            data.fingerprint,
            data_digests=digests,
            labels_version=LABELS_VERSION,
            family_plugin=plugin,
        )
    progress = Progress(**checkpoint.manifest.progress)
    progress.family_plugin = plugin
    saved = StoredConfig.of(checkpoint.manifest.config).values
    allowed, recorded = config.checkpoint.allow_changes, progress.data_digests
    has_other_data = progress.data_fingerprint != data.fingerprint
    if has_other_data and (keys := keys_lacking_consent(config, saved, recorded, digests, allowed)):
        why = what_changed(config, keys, f"{checkpoint.folder} was saved")
        if not recorded:
            keys = ["dataset"]
            why = (
                f"dataset: the data or its tokenizer has changed since {checkpoint.folder} was "
                "saved, or the earlier release that saved it read or labelled the data otherwise"
            )
        consent = ",".join([*allowed, *keys])
        raise UserError(f"{why}. Add 'checkpoint.allow_changes=[{consent}]' to go on with it.")
    data.go_on_from(Bookmark.from_json(position))
    if progress.step >= data.total_steps:
        _refuse_idle_start(config, data, progress, saved)
    if has_other_data or _changes_what_is_usual(config, saved, progress.step):
        progress.forget_usual_steps()
    if has_other_data or _loses_best(config, saved, progress):
        start_anew(config, progress)
    for doubt in data.course.doubts:
        log.warning("%s", doubt)
    if not has_other_data:
        _warn_of_another_order(data, saved)
    progress.data_fingerprint, progress.data_digests = data.fingerprint, digests
    progress.labels_version = LABELS_VERSION
    if any(
        saved["train"][key] != getattr(config.train, key) for key in ("loss_scale", "precision")
    ):
        progress.loss_scaler = None
    return progress


def _loses_best(config: Config, saved: Values, progress: Progress) -> bool:
    """Whether evaluations measure something else from now on, or their best checkpoint is gone."""
    if progress.best is None:
        return False
    best_step, metric = progress.best["step"], config.checkpoint.best_metric
    changed = differences(saved, config.model_dump(mode="json"))
    is_gone = not Path(str(config.run_dir), "checkpoints", f"step_{best_step}").is_dir()
    measuring = list(MEASURING)
    if metric.partition("/")[0].endswith("_ema") and not config.optimizer.has_ema:
        measuring.append("optimizer.name")
    if metric not in progress.evaluations:  # It is a callback's.
        measuring.append("train.callbacks")
    is_parents = _is_new_branch(config, saved) and best_step < progress.step
    return (
        is_parents
        or (config.checkpoint.keep_best and is_gone)
        or any(is_under(key, measuring) for key in changed)
    )


def _is_new_branch(config: Config, saved: Values) -> bool:
    return config.checkpoint.branch_from not in (None, saved["checkpoint"]["branch_from"])


def _warn_of_another_order(data: Data, saved: Values) -> None:
    """Under two options the order depends on the batch or the length, which a resume may change."""
    keys = ("global_batch_size", "batch_schedule", "steps", "epochs", "tokens")
    now = data.order
    train = data.request.train.model_copy(update={key: saved["train"][key] for key in keys})
    before = Order(now.sizes, replace(data.request, train=train))
    if before.epoch_size != now.epoch_size:
        cause = "dataset.padded_samples: another largest batch"
    elif now.full_shuffle and before.run_size != now.run_size:
        cause = "finetune.full_shuffle_instruction_dataset: another number of epochs"
    else:
        return
    log.warning("%s gives another order, so some samples will repeat and others be missed.", cause)


def _refuse_idle_start(config: Config, data: Data, progress: Progress, saved: Values) -> None:
    """It would finish at once, with weights that have not seen its data, or are its parent's."""
    step, sizes = progress.step, config.train.batch_sizes
    rows_done, epoch_size = sizes.rows_in(step), data.order.epoch_size
    longer = f"train.steps={math.ceil(sizes.steps_for(rows_done + epoch_size))}"
    if config.train.epochs is not None:
        longer = f"train.epochs={data.course.start.counted_rows // epoch_size + 1}"
    if config.train.tokens is not None:
        tokens = data.course.start.counted_tokens + epoch_size * config.dataset.seq_length
        longer = f"train.tokens={tokens}"
    if progress.data_fingerprint != data.fingerprint:
        raise UserError(
            f"dataset: with this data the run has {data.total_steps} step(s), and it is already at "
            f"step {step}. To start afresh, pick another run_dir. To go on, add {longer}."
        )
    if _is_new_branch(config, saved):
        raise UserError(
            f"checkpoint.branch_from: the run has {data.total_steps} step(s), so a branch from "
            f"step {step} has none to train. Add {longer}, or checkpoint.branch_steps."
        )


def _changes_what_is_usual(config: Config, saved: Values, steps_done: int) -> bool:
    """Whether the steps before the checkpoint say nothing of what a spike is after it."""
    train = saved["train"]
    sizes = BatchSizes(train["batch_schedule"] or [(1, train["global_batch_size"])])
    changed = differences(
        saved, config.model_dump(mode="json"), [*keys_with(FREE_ON_RESUME), *PLACES]
    )
    return config.train.batch_sizes.at(steps_done + 1) < sizes.at(steps_done + 1) or any(
        is_under(key, ["train.loss", "finetune", "dataset", "model", "megatron"]) for key in changed
    )


def refuse_other_validation_data(config: Config, data: Data, checkpoint: CheckpointReader) -> None:
    """`eval` lists the keys that it was given in checkpoint.allow_changes."""
    progress, given = Progress(**checkpoint.manifest.progress), config.checkpoint.allow_changes
    if progress.data_fingerprint == data.fingerprint or is_under("dataset.path", given):
        return
    saved = StoredConfig.of(checkpoint.manifest.config).values
    is_labelled_alike = progress.labels_version == LABELS_VERSION or config.dataset.name == "demo"
    if not progress.data_digests and (given or not is_labelled_alike):
        return  # Its tokens are all that it knows of its data, and they may differ by right.
    now = input_digests(data.request)
    if progress.data_digests:
        parts = {data.source_of[rows].part for rows in data.parts["validation"].values()}
        unread = ["test"] if "train" in parts else ["test", "train"]
        now = {name: value for name, value in now.items() if name not in unread}
        if not changed_inputs(progress.data_digests, now):
            return
    if keys := keys_lacking_consent(config, saved, progress.data_digests, now, given):
        again = "dataset=demo" if config.dataset.name == "demo" else f"{keys[0]}=..."
        raise UserError(
            f"{what_changed(config, keys, f'{checkpoint.folder} was saved')}, so the loss would "
            f"not be comparable with the run's. To score on it anyway, name it: {again}"
        )
