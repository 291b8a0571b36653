"""A sweep ranks every job in its folder, so they must all have had the same data and start."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint import run_folder
from launcher.errors import UserError
from launcher.options.values import get_key
from launcher.schema import Config
from launcher.store.manifest import (
    checkpoint_folders,
    holds_run_weights,
    named_checkpoint,
    resumed_manifest,
)
from launcher.sweep.folder import SweepFolder, SweepJob
from launcher.train.start.same_data import KEY_OF_INPUT, PICKED_BY, refuse_other_data
from launcher.weights.reference import reference_key


def refuse_changed_data(sweep: SweepFolder) -> None:
    for first, *_ in _trained_jobs_by_inputs(sweep):
        folder = sweep.folder_of(first.number)
        try:
            config = run_folder.load_config(folder)
        except UserError:
            continue  # The job reports that itself, if it is run.
        refuse_other_data(config, folder, "Its jobs would not be comparable. Pick another run_dir")


def fail_jobs_of_other_data(sweep: SweepFolder) -> None:
    """Those that started after a file had changed under the sweep."""
    for jobs in _trained_jobs_by_inputs(sweep):
        digests = {job.number: found for job in jobs if (found := _digests_of(sweep, job))}
        for number, own in digests.items():
            if own != digests[first := min(digests)]:
                message = f"dataset: the content has changed since job {first} began"
                sweep.record_failure(number, message, 2)


def _digests_of(sweep: SweepFolder, job: SweepJob) -> dict[str, str] | None:
    with suppress(UserError):
        return run_folder.read_summary(sweep.folder_of(job.number)).get("data_digests")
    return None


def _trained_jobs_by_inputs(sweep: SweepFolder) -> Iterable[list[SweepJob]]:
    """The jobs that name the same files."""
    keys = {*KEY_OF_INPUT.values(), "finetune.name", "dataset.commits"}.union(*PICKED_BY.values())
    groups: dict[str, list[SweepJob]] = {}
    for job in sweep.jobs():
        folder = sweep.folder_of(job.number)
        if checkpoint_folders(folder) or (folder / run_folder.SUMMARY_NAME).exists():
            inputs = json.dumps([get_key(job.config, key) for key in keys])
            groups.setdefault(inputs, []).append(job)
    return groups.values()


def refuse_other_start(sweep: SweepFolder, config: Config) -> None:
    """A job that names a run gets its last checkpoint, and that run may have gone on."""
    if checkpoint_folders(Path(str(config.run_dir))):
        return
    values = config.model_dump(mode="json")
    for key in filter(None, ("checkpoint.init_from", reference_key(config))):
        if (run := get_key(values, key)) is None or not holds_run_weights(Path(run)):
            continue
        alike = (job for job in sweep.jobs() if get_key(job.config, key) == run)
        folders = (sweep.folder_of(job.number) for job in alike)
        if (begun := next(filter(checkpoint_folders, folders), None)) is None:
            continue
        manifest = resumed_manifest(begun)
        then = manifest.base if key == "checkpoint.init_from" else manifest.reference
        if then is not None and then.name != (now := named_checkpoint(Path(run))).name:
            raise UserError(
                f"{key}: job {begun.name} took {then.name} of {run}, which is now at {now.name}, "
                "so this job would not be comparable. Name a checkpoint, and pick another run_dir"
            )
