"""How a config differs from a checkpoint's, and which differences a run may go on with."""

import json
import logging
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.checkpoint.migration import StoredConfig, idle_inherited_keys
from launcher.errors import UserError
from launcher.options.batch_sizes import BatchSizes
from launcher.options.traits import FREE_ON_RESUME
from launcher.options.values import Values, differences, is_under, show_value
from launcher.schema import Config, keys_with
from launcher.store.manifest import BEST, Manifest, read_manifest
from launcher.train.start.same_data import moved_inputs
from launcher.weights.origin import Origin, same_step_in

# They decide which tensors a checkpoint holds, so checkpoint.allow_changes cannot let them change.
FIXED_KEYS = tuple(
    f"finetune.lora.{name}" for name in ("also_train", "rank", "separate_parts", "skipped_parts")
)

log = logging.getLogger(__name__)


def learning_changes(old: Values, new: Values) -> dict[str, tuple[Any, Any]]:
    """The differences that would make a resumed run another run."""
    # `_changed_start` judges the first weights, which have more than one name.
    ignored = [*keys_with(FREE_ON_RESUME, new), "checkpoint.init_from", "checkpoint.init_weights"]
    changes = differences(old, new, ignored) | _changed_start(old["checkpoint"], new["checkpoint"])
    if "train.batch_schedule" in changes and new["train"]["batch_schedule"]:
        changes.pop("train.global_batch_size", None)  # it only follows
    for key in idle_inherited_keys(old, new):
        changes.pop(key, None)
    for section in ("optimizer", "schedule"):
        if f"{section}.name" in changes:
            # Keys that only one of the two choices has would bury the one that matters.
            unshared = set(old[section]) ^ set(new[section])
            for name in unshared:
                changes.pop(f"{section}.{name}", None)
    return changes


def _changed_start(old: Values, new: Values) -> dict[str, tuple[Any, Any]]:
    """Other first weights would be ignored. A checkpoint names the very step that it came from."""
    if new["init_from"] is None:
        return {}
    keys = ["init_weights"] if old["init_weights"] != new["init_weights"] else []
    if not (old["init_from"] and _led_to(Path(new["init_from"]), Path(old["init_from"]).resolve())):
        keys.append("init_from")
    return {f"checkpoint.{key}": (old[key], new[key]) for key in keys}


def _led_to(named: Path, step: Path) -> bool:
    """A run, and its link to the best, may stand for another of its steps by now."""
    is_link = named.name == BEST and named.parent.resolve() == step.parent
    return is_link or named.resolve() in (step, step.parent.parent)


def _moved_weights(manifest: Manifest, config: Config, keys: Collection[str]) -> list[str]:
    """Those of the changed `keys` that name the same first weights in another place.

    Under LoRA the ranks compare each frozen weight with its digest, so any place may be tried.
    """
    moved, is_checked = [], bool(manifest.progress.get("frozen_digests"))
    with suppress(UserError):
        if "checkpoint.init_from" in keys and (base := manifest.base) is not None:
            place = same_step_in(config.checkpoint.init_from, base)
            if place and base.is_dir():
                moved += ["checkpoint.init_from"] * (
                    read_manifest(place).files == read_manifest(base).files
                )
            elif place and is_checked:
                moved.append("checkpoint.init_from")
        if "model.path" in keys and is_checked and Origin.of(config, manifest).huggingface_root():
            moved.append("model.path")
    return moved


def _refuse_other_past(manifest: Manifest, saved: Values, config: Config) -> None:
    """A batch schedule counts from step 1, so a new one must still lead to the data position."""
    old, new, step = saved["train"], config.train.batch_sizes, manifest.step
    if (rows := manifest.progress["samples"]) == new.rows_in(step):
        return
    past = old["batch_schedule"] or [[1, old["global_batch_size"]]]
    stages = [stage for stage in past if stage[0] <= step] + [[step + 1, new.at(step + 1)]]
    stages += [list(stage) for stage in new.stages if stage[0] > step + 1]
    advice = ""
    if BatchSizes(stages).rows_in(step) == rows:
        text = json.dumps(stages, separators=(",", ":"))
        advice = f": 'train.batch_schedule={text}'"
    raise UserError(
        f"train.batch_schedule: the first {step} steps took {rows} rows, and with these sizes "
        f"they would have taken {new.rows_in(step)}. Keep the batch sizes of the steps that are "
        f"done{advice}"
    )


def _skips_same_past(manifest: Manifest, saved: Values, config: Config) -> bool:
    """Steps that are still to come may be listed freely. One that was trained cannot be."""
    old, new = (
        {step for step in steps or () if step <= manifest.step}
        for steps in (saved["train"]["skip_steps"], config.train.skip_steps)
    )
    if late := sorted(new - old):
        raise UserError(
            f"train.skip_steps: the checkpoint of step {manifest.step} has trained step {late[0]} "
            "already. To skip it, branch from an earlier checkpoint"
        )
    return old == new


def refuse_changes(
    manifest: Manifest,
    config: Config,
    folder: Path,
    is_branch: bool = False,
    url: str | None = None,
) -> None:
    """`url` is given for a checkpoint that is still in the mirror."""
    if manifest.progress.get("imported_from"):
        raise UserError(
            f"{folder} holds imported weights, with no optimizer state or data position to go on "
            f"from. Start a run in another run_dir, with "
            f"checkpoint.init_from={shlex.quote(str(folder))}"
        )
    saved, allowed = StoredConfig.of(manifest.config).values, config.checkpoint.allow_changes
    changes = learning_changes(saved, config.model_dump(mode="json"))
    if "train.skip_steps" in changes and _skips_same_past(manifest, saved, config):
        allowed = (*allowed, "train.skip_steps")
    unasked = [key for key in changes if not is_under(key, allowed)]
    moved = moved_inputs(config, unasked, manifest.progress)
    moved += _moved_weights(manifest, config, unasked)
    changes = {key: change for key, change in changes.items() if key not in moved}
    if "train.batch_schedule" in changes:
        _refuse_other_past(manifest, saved, config)
    afresh = "leave out checkpoint.branch_from" if is_branch else "pick another run_dir"
    afresh, place = (afresh, folder) if url is None else ("pick another checkpoint.mirror", url)
    lines = {
        key: f"{key}: {show_value(old)} -> {show_value(new)}" for key, (old, new) in changes.items()
    }
    if fixed := [lines[key] for key in changes if key in FIXED_KEYS]:
        raise UserError(
            f"{place} holds a run at step {manifest.step}, whose tensors cannot change: "
            f"{'; '.join(fixed)}. {afresh.capitalize()}. A new run can start from this one's "
            "weights, with checkpoint.init_from."
        )
    if refused := [key for key in changes if not is_under(key, allowed)]:
        listed = "".join(f"\n  {lines[key]}" for key in refused)
        keys = ",".join([*allowed, *refused])
        raise UserError(
            f"{place} holds a run at step {manifest.step}, and this config differs from its "
            f"checkpoint's:{listed}\nTo go on with these changes, add "
            f"'checkpoint.allow_changes=[{keys}]'. To start afresh, {afresh}."
        )
    if lines and url is None:
        action = "Branching" if is_branch else "Resuming"
        log.warning("%s with changes: %s.", action, "; ".join(lines.values()))
