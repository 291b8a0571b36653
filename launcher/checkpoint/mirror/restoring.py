"""Downloads a run from its mirror into a hidden folder, and then moves it into place."""

import logging
import shutil
from pathlib import Path

from launcher.checkpoint.best import best_name, link_best
from launcher.checkpoint.mirror.index import KEY, MirrorIndex, own_step
from launcher.checkpoint.run_folder import RUN_NAME, SUMMARY_NAME
from launcher.files.atomic import flush_to_disk
from launcher.files.remote import RemoteFolder, is_inside
from launcher.store.manifest import (
    MANIFEST_NAME,
    DamagedCheckpointError,
    Manifest,
    note_saved_step,
    read_manifest,
    verify_files,
)

STAGING_NAME = ".restoring"
RESTORE_LOCK_NAME = ".restore.lock"

log = logging.getLogger(__name__)


class Restorer:
    """What is whole in `staging` stays there after a failure, so a second try goes on from it."""

    def __init__(self, run_dir: Path, store: RemoteFolder, index: MirrorIndex) -> None:
        self.run_dir, self.store, self.index = run_dir, store, index
        self.staging = run_dir / STAGING_NAME

    def fetch_records(self) -> None:
        for name in self.index.records:
            if not self.store.download(name, self.staging / name):
                (self.staging / name).unlink(missing_ok=True)

    def fetch_manifest(self, name: str) -> Manifest:
        folder = self.staging / name
        self.store.download(f"{name}/{MANIFEST_NAME}", folder / MANIFEST_NAME)
        try:
            manifest = read_manifest(folder)
        except DamagedCheckpointError as damage:
            raise self._in_mirror(damage) from None
        if not self.index.has(name, manifest) or not all(map(is_inside, manifest.files)):
            raise DamagedCheckpointError(f"{self.store.url}/{name}: it is not the one in the index")
        return manifest

    def fetch_checkpoint(self, name: str) -> Manifest:
        manifest, folder = self.fetch_manifest(name), self.staging / name
        gigabytes = sum(facts["bytes"] for facts in manifest.files.values()) / 1e9
        log.info("Fetching %s/%s (%.2f GB).", self.store.url, name, gigabytes)
        for file in manifest.files:
            if not is_whole(folder, manifest, file):
                self.store.download(f"{name}/{file}", folder / file)
                try:
                    verify_files(folder, manifest, [file])
                except DamagedCheckpointError as damage:
                    raise self._in_mirror(damage) from None
        return manifest

    def restore(self, candidates: list[str]) -> list[DamagedCheckpointError]:
        """The first whole one of these checkpoints. Gives the faults of those before it.

        They leave the index, so that they are copied again.
        """
        faults = []
        for name in candidates:
            try:
                step = (manifest := self.fetch_checkpoint(name)).step
            except DamagedCheckpointError as damage:
                faults.append(damage)
                del self.index.checkpoints[name]
                continue
            for fault in faults:
                log.warning("%s: damaged checkpoint %s. Using step_%d.", KEY, fault, step)
            held = [each for each in self.index.checkpoints if not own_step(each)]
            held = [each for each in held if not (self.run_dir / each).exists()]
            for each in held:
                self.fetch_checkpoint(each)
            self._move_into_place([*held, *self._fetch_best(manifest), name], step)
            link_best(self.run_dir, best_name(manifest))
            break
        self.discard()
        return faults

    def _fetch_best(self, manifest: Manifest) -> list[str]:
        """The run's best checkpoint, if that is an earlier one."""
        name = f"checkpoints/{best_name(manifest)}"
        if name not in self.index.checkpoints or own_step(name) == manifest.step:
            return []
        try:
            self.fetch_checkpoint(name)
        except DamagedCheckpointError as damage:
            log.warning("%s: the best checkpoint is damaged: %s.", KEY, damage)
            return []
        return [name]

    def discard(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def _move_into_place(self, checkpoints: list[str], step: int) -> None:
        """Until the run's own checkpoint is there, the next start restores again."""
        (self.run_dir / SUMMARY_NAME).unlink(missing_ok=True)
        # run.json goes first: it is what marks the folder as ours.
        for name in sorted(self.index.records, key=lambda name: name != RUN_NAME):
            has_own = name in (RUN_NAME, "train.log") and (self.run_dir / name).exists()
            if (self.staging / name).is_file() and not has_own:
                (self.run_dir / name).parent.mkdir(parents=True, exist_ok=True)
                (self.staging / name).replace(self.run_dir / name)
        self.index.keep_in(self.run_dir)
        for name in checkpoints:
            target = self.run_dir / name
            partial = target.with_name(f".{target.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            # `checkpoints` may be a link to another disk.
            shutil.move(self.staging / name, partial)
            if target.exists():
                aside = target.with_name(f"{target.name}.replaced")
                shutil.rmtree(aside, ignore_errors=True)
                target.rename(aside)
            partial.rename(target)
            flush_to_disk(target.parent)
        note_saved_step(self.run_dir, step)

    def _in_mirror(self, damage: DamagedCheckpointError) -> DamagedCheckpointError:
        return DamagedCheckpointError(str(damage).replace(str(self.staging), self.store.url))


def is_whole(folder: Path, manifest: Manifest, file: str) -> bool:
    try:
        verify_files(folder, manifest, [file])
    except DamagedCheckpointError:
        return False
    return True
