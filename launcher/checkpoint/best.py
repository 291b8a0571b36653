"""checkpoints/best: a link to the checkpoint with the best validation metric. No torch."""

import logging
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.holding import link_checkpoint
from launcher.store.manifest import BEST, DamagedCheckpointError, Manifest, read_manifest

log = logging.getLogger(__name__)


def best_name(manifest: Manifest) -> str | None:
    """The folder that this checkpoint knows as its run's best, if the run keeps that."""
    best = manifest.progress.get("best")
    return f"step_{best['step']}" if best and manifest.config["checkpoint"]["keep_best"] else None


def keep_former_best(run_dir: Path, name: str | None) -> None:
    """When the search starts anew. No later checkpoint may be as good, so it is never pruned."""
    if name is None or not (folder := run_dir / "checkpoints" / name).is_dir():
        return
    former = folder.with_name(f"former_{BEST}_{name}")
    with suppress(DamagedCheckpointError):
        if not former.exists():
            link_checkpoint(folder, read_manifest(folder), former)
        log.info("The best checkpoint until now is kept as %s.", former)


def link_best(run_dir: Path, name: str | None) -> None:
    """Points the link at the checkpoint of that name. Without one there is no link."""
    link = run_dir / "checkpoints" / BEST
    try:
        if link.is_dir() and not link.is_symlink():
            # A copy of the run has made a folder of the link.
            link.rename(link.with_name(f"{BEST}.copied-{link.stat().st_mtime_ns}"))
        if name is None or not link.with_name(name).is_dir():
            link.unlink(missing_ok=True)
            return
        new = link.with_name(f".{BEST}.new")
        new.unlink(missing_ok=True)
        new.symlink_to(name, target_is_directory=True)
        new.replace(link)
    except OSError as error:
        log.warning("%s could not be made (%s). The best is %s.", link, error.strerror, name)
