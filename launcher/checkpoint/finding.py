"""Finding the checkpoint to go on from, with all ranks together."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from launcher.checkpoint.tensors import CheckpointReader, StoredBox, writer_of
from launcher.engine.rank import Rank
from launcher.files.manifest import (
    DamagedCheckpointError,
    Manifest,
    checkpoints_at,
    first_whole,
    read_manifest,
    verify_files,
)


def newest_whole_checkpoint(
    candidates: Sequence[Path], rank: Rank
) -> tuple[CheckpointReader | None, list[Path]]:
    """The first of rank 0's candidates that is whole, and the damaged ones before it."""
    folders = list(map(Path, rank.broadcast_json([str(folder) for folder in candidates])))
    if not folders:
        return None, []
    reader = _open_together(folders, rank)
    return reader, folders[: folders.index(reader.folder)]


def open_checkpoint(path: Path, rank: Rank) -> CheckpointReader:
    """The checkpoint at `path`, or the newest whole one of the run there."""
    names = rank.together(lambda: list(map(str, checkpoints_at(path))) if rank.index == 0 else None)
    return _open_together(list(map(Path, rank.broadcast_json(names))), rank)


def _own_files(manifest: Manifest, rank: Rank) -> list[str]:
    """The ranks share the files out. In the same layout each gets those that it will load."""
    return [name for name in manifest.files if writer_of(name) % rank.world_size == rank.index]


def _open_together(folders: Sequence[Path], rank: Rank) -> CheckpointReader:
    def check(folder: Path) -> Manifest:
        found = rank.together(partial(_damage_in_share, folder, rank))
        for complaint in filter(None, rank.gather_json(found)):
            raise DamagedCheckpointError(complaint)
        return read_manifest(folder)

    folder, manifest = first_whole(folders, check, warns=rank.index == 0)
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
