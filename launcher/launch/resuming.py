"""Decides whether a config may start, or go on, in a run folder. A refusal changes nothing."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoint import branch, run_folder
from launcher.checkpoint.holding import hold_for_finished_run
from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.mirror.index import INDEX_NAME
from launcher.checkpoint.mirror.restoring import RESTORE_LOCK_NAME
from launcher.checkpoint.private_variables import PRIVATE_NAME
from launcher.errors import UserError
from launcher.files.megatron_folder import TRAIN_ON, refuse_megatron_checkpoint
from launcher.files.metrics import last_step_in
from launcher.launch.changes import learning_changes, refuse_changes
from launcher.launch.messages import LOG_NAME
from launcher.launch.mirror_start import meet_mirror
from launcher.launch.mirroring import mirroring
from launcher.options.hub_path import is_hub_path
from launcher.options.sweep import SweepOptions
from launcher.options.traits import PATH_OR_TEXT, RUN_LENGTH
from launcher.options.values import Values, get_key, with_keys
from launcher.report import write_report
from launcher.schema import Config, keys_with
from launcher.store.full_disk import FullDiskError, reporting_a_full_disk
from launcher.store.manifest import (
    SAVED_NAME,
    Manifest,
    checkpoint_folders,
    last_saved_step,
    resumed_manifest,
    step_in_name,
)
from launcher.train.start.same_data import refuse_other_data

# What a job script or the system may put in a folder before the run starts.
BYSTANDERS = (".*", "lost+found", "*.out", "*.err", "*.log", INDEX_NAME)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    # With `run_dir` final.
    config: Config
    # The summary and its `run_dir`, when there is nothing left to train.
    finished: dict[str, Any] | None
    # The keys that the folder settles: the defaults of the release that started the run, and
    # the commits of its data on the hub.
    settled: Values


@contextmanager
def open_run(config: Config) -> Iterator[OpenRun]:
    """Make or check the run's folder, and keep it locked."""
    if config.sweep != SweepOptions():
        raise UserError("sweep: its keys are for a sweep, and this is one run. Leave them out")
    is_new = config.run_dir is None or not Path(config.run_dir).exists()
    if config.run_dir is not None:
        _refuse_lost_disk(Path(config.run_dir))
    _refuse_branch_in_parent(config)
    folder = run_folder.make_folder(config.run_dir)
    config = config.model_copy(update={"run_dir": str(folder)})
    if run_folder.is_sweep(folder):
        raise UserError(f"run_dir: {folder} is a sweep. Add -m, or name one of its jobs")
    if not run_folder.is_run(folder):
        require_unused(folder, "run")
    with (
        leaving_no_empty_run(folder, is_new),
        reporting_a_full_disk(folder),
        run_folder.locked(folder / run_folder.LOCK_NAME),
    ):
        catch_up_with_mirror(config)
        _refuse_lost_checkpoints(folder)
        if is_new_branch(config):
            yield from _start_branch(config, folder)
            return
        config, settled = _settle(config, _stored_in(folder))
        if not run_folder.is_run(folder):
            run_folder.write_config(folder, config)
        finished = _check_resume(config, folder)
        with mirroring(config):
            yield OpenRun(config, finished, settled)


def catch_up_with_mirror(config: Config) -> None:
    """The caller holds the lock of `run_dir`."""
    if (url := config.checkpoint.mirror) is not None:
        check = partial(_check_mirrored_run, config)
        meet_mirror(Path(str(config.run_dir)), url, config.env, check)


def _check_mirrored_run(config: Config, manifest: Manifest, records: Path) -> None:
    """As for a run in `run_dir`. `records` is a folder with the mirror's small files."""
    parent, url = config.checkpoint.branch_from, config.checkpoint.mirror
    if parent is not None and not branch.is_branch_of(records, Path(parent)):
        raise UserError(
            f"checkpoint.mirror: {url} holds a run that is not a branch of {parent}. Give the "
            "branch a mirror of its own"
        )
    config, _ = _settle(config, _stored_in(records))
    # That folder's tokenizer stands in for one that is gone.
    refuse_changes(manifest, config.model_copy(update={"run_dir": str(records)}), records, url=url)


def _refuse_lost_disk(folder: Path) -> None:
    checkpoints = folder / "checkpoints"
    if checkpoints.is_symlink() and not checkpoints.exists():
        raise UserError(
            f"run_dir: {checkpoints} is a link to {os.readlink(checkpoints)}, which is not there. "
            "Mount or restore that, or pick another run_dir"
        )


def _refuse_lost_checkpoints(folder: Path) -> None:
    """Starting again would write over the records of the steps that were done."""
    checkpoints = folder / "checkpoints"
    if not run_folder.is_run(folder) or checkpoint_folders(folder):
        return
    if run_folder.read_summary(folder).get("status") == "finished":
        return
    step = last_saved_step(folder)
    if not step and not (folder / SAVED_NAME).exists() and (stored := _stored_in(folder)):
        # A killed run without that record: its metrics tell whether it got as far as a save.
        every = stored.values["checkpoint"]["every"]
        step = (last_step_in(folder / "metrics.jsonl") - 1) // every * every if every else 0
    if step > 0:
        raise UserError(
            f"run_dir: {folder} was saved at step {step}, but {checkpoints} no longer holds a "
            "checkpoint. Restore it, or pick another run_dir to start again"
        )


def is_new_branch(config: Config) -> bool:
    """Whether the run is a branch that has yet to get its parent's checkpoint."""
    has_begun = config.run_dir is not None and (
        checkpoint_folders(Path(config.run_dir)) or run_folder.read_summary(config.run_dir)
    )
    return config.checkpoint.branch_from is not None and not has_begun


def _refuse_branch_in_parent(config: Config) -> None:
    if config.checkpoint.branch_from is None or config.run_dir is None:
        return
    checkpoint, folder = Path(config.checkpoint.branch_from), Path(config.run_dir)
    if checkpoint.parent.name == "checkpoints":
        parent, place = checkpoint.parent.parent.resolve(), folder.resolve()
        if place == parent or place.is_relative_to(parent / "checkpoints"):
            raise UserError(
                f"run_dir: {folder} belongs to the parent run. A branch needs its own folder"
            )
    if not is_new_branch(config) and not branch.is_branch_of(folder, checkpoint):
        raise UserError(
            f"run_dir: {folder} holds a run that is not a branch of {checkpoint}. Pick "
            "another run_dir"
        )


def check_branch(config: Config) -> tuple[Config, Values, Manifest]:
    """Whether a new branch may start: its config, the keys that the parent settles, and its start.

    It needs `config` with absolute paths, and changes no file.
    """
    checkpoint = Path(str(config.checkpoint.branch_from))
    try:
        manifest = branch.read_branch_point(checkpoint)
    except UserError as error:
        raise UserError(f"checkpoint.branch_from: {error}") from None
    implied = run_folder.read_implied(run_folder.run_folder_of(checkpoint))
    config, settled = _settle(config, StoredConfig.of(manifest.config, implied))
    refuse_changes(manifest, config, checkpoint, is_branch=True)
    run_id = config.env.get("WANDB_RUN_ID")
    if config.logging.wandb and run_id and run_id == manifest.config["env"].get("WANDB_RUN_ID"):
        raise UserError(
            f"env.WANDB_RUN_ID: {run_id} is the parent's, so the branch would log into its run. "
            "Give another, or an empty one"
        )
    if config.train.steps is not None and config.train.steps <= manifest.step:
        raise UserError(
            f"train.steps: {config.train.steps}, so a branch from step {manifest.step} has nothing "
            "to train. Raise it, or give checkpoint.branch_steps"
        )
    return config, settled, manifest


def _start_branch(config: Config, folder: Path) -> Iterator[OpenRun]:
    try:
        config, settled, manifest = check_branch(config)
        run_folder.write_config(folder, config)
        branch.start_branch(folder, Path(str(config.checkpoint.branch_from)), manifest)
        _warn_of_passed_stop(config, manifest)
        with mirroring(config):
            yield OpenRun(config, None, settled)
    except UserError:
        # The ranks save the tokenizer once their own checks have passed.
        if not (folder / "tokenizer").exists():
            branch.undo_branch(folder)
        raise


def _stored_in(folder: Path) -> StoredConfig | None:
    # Without a readable config.yaml, the checkpoint still refuses any difference.
    with suppress(UserError):
        return run_folder.read_stored_config(folder)
    return None


def _settle(config: Config, earlier: StoredConfig | None) -> tuple[Config, Values]:
    """The config with `OpenRun.settled`, and those keys."""
    defaults = {} if earlier is None else earlier.earlier_defaults(config.implied)
    settled = defaults | _commits(config, earlier) | _places_that_are_gone(config, earlier)
    return with_implied(config, settled), settled


def _places_that_are_gone(config: Config, stored: StoredConfig | None) -> Values:
    """A relative path that leads nowhere any more would pass for a hub id or a template."""
    values = config.model_dump(mode="json")
    given = {key: get_key(values, key) for key in keys_with(PATH_OR_TEXT)}
    return {
        key: place
        for key, path in given.items()
        if path and stored and path != (place := get_key(stored.values, key))
        if os.path.abspath(path) == place
    }


def _commits(config: Config, stored: StoredConfig | None) -> Values:
    """A data set on the hub stays at the commit that the run first read."""
    if not any(map(is_hub_path, config.dataset.paths + config.dataset.val_paths)):
        return {}
    from launcher.data.folders.pinning import pinned_commits_under

    earlier = [] if stored is None else get_key(stored.values, "dataset.commits")
    return {"dataset.commits": pinned_commits_under(config.env, config.dataset, earlier)}


def with_implied(config: Config, changes: Values) -> Config:
    """`config` with other values for some keys that nobody typed."""
    if not changes:
        return config
    values = with_keys(config.model_dump(mode="json"), changes)
    return Config.restore(values, config.implied | changes)


def require_unused(folder: Path, kind: str) -> None:
    ours = (run_folder.RUN_NAME, run_folder.SWEEP_NAME)
    names = sorted(p.name for p in folder.iterdir() if not any(map(p.match, BYSTANDERS)))
    # Another process may have marked the folder a moment ago. The lock settles that.
    if names and not (folder / ours[kind == "sweep"]).exists():
        refuse_megatron_checkpoint(folder, f"{TRAIN_ON}, in another run_dir", "run_dir")
        raise UserError(
            f"run_dir: {folder} is not a {kind}, and holds other files, such as {names[0]}. "
            "Pick a new or empty folder"
        )


def begin_training(config: Config) -> None:
    """Every check has passed, so from here on the folder describes this config."""
    folder = Path(str(config.run_dir))
    (folder / run_folder.SUMMARY_NAME).unlink(missing_ok=True)
    run_folder.write_config(folder, config)


@contextmanager
def leaving_no_empty_run(folder: Path, is_new: bool) -> Iterator[None]:
    """A run that was refused before its first step, or found no room, leaves no folder behind."""
    try:
        yield
    except (UserError, FullDiskError):
        ours = {run_folder.CONFIG_NAME, run_folder.IMPLIED_NAME, run_folder.RUN_NAME}
        ours |= {run_folder.LOCK_NAME, LOG_NAME, PRIVATE_NAME, INDEX_NAME, RESTORE_LOCK_NAME}
        with suppress(OSError):
            if is_new and {path.name for path in folder.iterdir()} <= ours:
                for name in ours:
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()
        raise


def _check_resume(config: Config, folder: Path) -> dict[str, Any] | None:
    values = config.model_dump(mode="json")
    summary = run_folder.read_summary(folder)
    has_finished = summary.get("status") == "finished"
    if not checkpoint_folders(folder):
        if not has_finished:
            return None
        saved = run_folder.read_stored_config(folder).values
        has_other_length = any(
            get_key(saved, k) != get_key(values, k) for k in keys_with(RUN_LENGTH)
        )
        if has_other_length or learning_changes(saved, values):
            raise UserError(
                f"run_dir: {folder} holds a finished run with another config, and no checkpoint "
                "to go on from. Pick another run_dir"
            )
        return _say_finished(config, folder, summary)
    manifest = resumed_manifest(folder)
    refuse_changes(manifest, config, folder)
    if has_finished and summary.get("step") == manifest.step and not _goes_on(config, manifest):
        # If the last checkpoint is damaged, the steps since the one before it are trained again.
        if resumed_manifest(folder, verify=True).step != manifest.step:
            return None
        if (path := manifest.config["model"]["path"]) != config.model.path:
            raise UserError(
                f"model.path: {folder} is a finished run from {path}. Pick another run_dir. If "
                "that model has only moved, give its new path to `eval` as model.path, and to "
                "`export` as --base"
            )
        return _say_finished(config, folder, summary)
    if (saved_step := last_saved_step(folder)) > (step_in_name(checkpoint_folders(folder)[0]) or 0):
        log.warning("The checkpoint of step %d is gone, so it is trained again.", saved_step)
    if config.train.steps is not None and config.train.steps < manifest.step:
        raise UserError(
            f"train.steps: {config.train.steps}, but {folder} is already at step {manifest.step}"
        )
    _warn_of_passed_stop(config, manifest)
    return None


def _warn_of_passed_stop(config: Config, manifest: Manifest) -> None:
    if (stop_step := config.train.stop_after_steps) is not None and stop_step <= manifest.step:
        log.warning("train.stop_after_steps: step %d has passed, so the run goes on.", stop_step)


def _has_stopped_gaining(config: Config, manifest: Manifest) -> bool:
    patience, best = config.train.early_stop, manifest.progress.get("best")
    return bool(patience and best and best["evaluations_since"] >= patience)


def _goes_on(config: Config, manifest: Manifest) -> bool:
    """Whether a finished run has steps to train under this config."""
    if _has_stopped_gaining(config, manifest):
        return bool(manifest.progress["best"]["metric"] != config.checkpoint.best_metric)
    if config.train.steps is not None:
        return config.train.steps > manifest.step
    if config.train.tokens is not None:
        position = manifest.progress.get("data_position")
        return position is None or config.train.tokens > position["counted_tokens"]
    # Only the data can tell how many steps that many epochs are.
    saved_epochs = get_key(manifest.config, "train.epochs")
    return saved_epochs is None or config.train.epochs > saved_epochs


def _say_finished(config: Config, folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    refuse_other_data(config, folder, "That run is finished. Pick another run_dir")
    if run_folder.hide_stored_variables(folder):
        write_report(folder)
    limits = "train.steps, epochs or tokens"
    if checkpoint_folders(folder):
        hold_for_finished_run(manifest := resumed_manifest(folder), folder / "checkpoints")
        if _has_stopped_gaining(config, manifest):
            limits = "train.early_stop" + f" and {limits}" * (not summary.get("stopped_early"))
    step = summary.get("step")
    log.info(
        "%s is already finished, at step %s. To train further, raise %s.", folder, step, limits
    )
    return summary | {"run_dir": str(folder)}
