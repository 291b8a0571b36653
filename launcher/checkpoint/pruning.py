"""Which of a run's checkpoints are no longer wanted, and removing them."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.checkpoint.best import best_name
from launcher.checkpoint.branch import branch_step
from launcher.checkpoint.mirror.index import SaveReason, local_index
from launcher.options.checkpoint import CheckpointOptions
from launcher.options.stages import is_multiple
from launcher.store.manifest import (
    DamagedCheckpointError,
    Manifest,
    checkpoint_folders,
    read_manifest,
    step_in_name,
)


def surplus(
    newest_first: Iterable[tuple[Path, SaveReason]], options: CheckpointOptions
) -> Iterator[Path]:
    """A temporary one, which only the clock or a best evaluation asked for, takes no place among
    `keep`, and goes once it is not the newest. So the kept steps do not depend on the run's speed.
    """
    counted = 0
    for age, (folder, reason) in enumerate(newest_first):
        if options.keeps_for_good(step_in_name(folder) or 0) or reason == "keep_every":
            counted += 1
        elif reason == "temporary":
            if age > 0:
                yield folder
        else:
            counted += 1
            if options.keep is not None and counted > options.keep:
                yield folder


def save_reason(manifest: Manifest | None, run_dir: Path) -> SaveReason:
    """By the `keep_every` that it was saved under, which a resume may have changed."""
    if manifest is None:
        return "step"
    if manifest.progress.get("is_temporary"):
        return "temporary"
    every = manifest.config["checkpoint"].get("keep_every")
    # A branch's first checkpoint is its parent's to keep.
    is_for_good = is_multiple(manifest.step, every) and manifest.step != branch_step(run_dir)
    return "keep_every" if is_for_good else "step"


def prune_checkpoints(run_dir: Path, options: CheckpointOptions) -> bool:
    """True if one had to stay, because the mirror has no copy of it yet."""
    manifests = {folder: _manifest_of(folder) for folder in checkpoint_folders(run_dir)}
    reasons = ((folder, save_reason(manifest, run_dir)) for folder, manifest in manifests.items())
    index, is_any_waiting = local_index(run_dir), False
    newest = next(filter(None, manifests.values()), None)
    for folder in surplus(reasons, options):
        if newest is not None and folder.name == best_name(newest):
            continue
        if options.mirror is not None and (manifest := manifests[folder]) is not None:
            name = f"checkpoints/{folder.name}"
            if not (index and index.url == options.mirror and index.has(name, manifest)):
                is_any_waiting = True
                continue
        # Renamed first, so that a kill leaves no half of a published checkpoint.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")), ignore_errors=True)
    return is_any_waiting


def regular_checkpoints(run_dir: Path) -> list[Path]:
    """Newest first, without the older ones that only the clock or a best evaluation has left."""
    manifests = {folder: _manifest_of(folder) for folder in checkpoint_folders(run_dir)}
    if (newest := next(filter(None, manifests.values()), None)) is None:
        return list(manifests)
    saved = newest.config["checkpoint"]
    options = CheckpointOptions(keep=saved["keep"], keep_every=saved.get("keep_every"))
    reasons = {folder: save_reason(manifest, run_dir) for folder, manifest in manifests.items()}
    left_over = [
        folder
        for folder in surplus(reasons.items(), options)
        if reasons[folder] == "temporary" or folder.name == best_name(newest)
    ]
    return [folder for folder in manifests if folder not in left_over]


def _manifest_of(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder)
    except DamagedCheckpointError:
        return None
