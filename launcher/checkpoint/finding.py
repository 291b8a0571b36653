"""Finding the checkpoint to go on from, with all ranks together."""

import logging
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from launcher.checkpoint.tensors import CheckpointReader, StoredBox, writer_of
from launcher.engine.rank import Rank
from launcher.errors import UserError
from launcher.files.manifest import (
    MANIFEST_NAME,
    DamagedCheckpointError,
    Manifest,
    checkpoint_folders,
    read_manifest,
    verify_files,
)

log = logging.getLogger(__name__)


def newest_whole_checkpoint(
    candidates: Sequence[Path], rank: Rank
) -> tuple[CheckpointReader | None, list[Path]]:
    """The first of rank 0's candidates that is whole, and the damaged ones before it."""
    damage: dict[Path, str] = {}
    for folder in map(Path, rank.broadcast_json([str(folder) for folder in candidates])):
        found = rank.together(partial(_damage_in_share, folder, rank))
        if complaints := list(filter(None, rank.gather_json(found))):
            damage[folder] = complaints[0]
            continue
        for complaint in damage.values() if rank.index == 0 else ():
            log.warning("Damaged checkpoint %s. Using %s.", complaint, folder.name)
        return _open_together(folder, rank), list(damage)
    if damage:
        advice = "Restore one, or use another run_dir to start again."
        raise UserError("\n".join(["every checkpoint is damaged:", *damage.values(), advice]))
    return None, []


def open_checkpoint(path: Path, rank: Rank) -> CheckpointReader:
    """The checkpoint at `path`, or the newest whole one of the run there."""
    candidates = [path] if (path / MANIFEST_NAME).exists() else checkpoint_folders(path)
    checkpoint, _ = newest_whole_checkpoint(candidates, rank)
    if checkpoint is None:
        raise UserError(f"{path}: no checkpoint here.")
    return checkpoint


def _own_files(manifest: Manifest, rank: Rank) -> list[str]:
    """The ranks share the files out. In the same layout each gets those that it will load."""
    return [name for name in manifest.files if writer_of(name) % rank.world_size == rank.index]


def _open_together(folder: Path, rank: Rank) -> CheckpointReader:
    manifest = read_manifest(folder)
    lister = CheckpointReader(folder, manifest, boxes=())
    listed = rank.together(lambda: list(lister.list_boxes(_own_files(manifest, rank))))
    boxes = (StoredBox(*box) for share in rank.gather_json(listed) for box in share)
    return CheckpointReader(folder, manifest, boxes)


def _damage_in_share(folder: Path, rank: Rank) -> str | None:
    try:
        manifest = read_manifest(folder)
        verify_files(folder, manifest, _own_files(manifest, rank))
    except DamagedCheckpointError as error:
        return str(error)
    return None


def set_aside(damaged: Sequence[Path]) -> None:
    """Keep them for the user, but out of the way of new checkpoints and of `keep`."""
    for folder in damaged:
        aside = folder.with_name(f"{folder.name}.damaged")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
