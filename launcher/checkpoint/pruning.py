"""Which of a run's checkpoints are no longer wanted."""

from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.branch import branch_step
from launcher.options.run import CheckpointOptions
from launcher.store.manifest import (
    DamagedCheckpointError,
    Manifest,
    checkpoint_folders,
    read_manifest,
    step_in_name,
)


def surplus_checkpoints(run_dir: Path, options: CheckpointOptions) -> Iterator[Path]:
    """One that only the clock asked for takes no place among `keep`, and goes once it is not the
    newest. So the steps that a run keeps do not depend on its speed.
    """
    counted = 0
    for age, folder in enumerate(checkpoint_folders(run_dir)):
        step = step_in_name(folder) or 0
        if options.keeps_for_good(step):
            counted += 1
            continue
        manifest = _manifest_of(folder)
        if manifest is not None and manifest.progress.get("saved_by_clock"):
            if age > 0:
                yield folder
            continue
        counted += 1
        is_too_old = options.keep is not None and counted > options.keep
        if is_too_old and not _was_saved_for_good(manifest, run_dir):
            yield folder


def _manifest_of(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except DamagedCheckpointError:
        return None


def _was_saved_for_good(manifest: Manifest | None, run_dir: Path) -> bool:
    """By the `keep_every` that it was saved under, which a resume may have changed."""
    if manifest is None or not (every := manifest.config["checkpoint"].get("keep_every")):
        return False
    # A branch's first checkpoint is its parent's to keep.
    return manifest.step % every == 0 and manifest.step != branch_step(run_dir)
