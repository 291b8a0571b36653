"""Brings the mirror up to date with the run's folder, in an order that any failure may cut."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from launcher.checkpoint.best import best_name
from launcher.checkpoint.mirror.index import (
    INDEX_NAME,
    KEY,
    MirroredCheckpoint,
    MirrorIndex,
    content_digest,
    local_index,
    new_id,
    own_step,
    remote_index,
)
from launcher.checkpoint.pruning import save_reason, surplus
from launcher.checkpoint.run_folder import SUMMARY_NAME
from launcher.errors import UserError
from launcher.files.atomic import checksum
from launcher.files.remote import RemoteFolder, StoreError
from launcher.options.checkpoint import CheckpointOptions
from launcher.store.manifest import (
    BASE,
    MANIFEST_NAME,
    REFERENCE,
    SAVED_NAME,
    DamagedCheckpointError,
    Manifest,
    checkpoint_folders,
    read_manifest,
    step_in_name,
    verify_files,
)

# Not a job's output or a tracker's folder, which may hold secrets, and no hidden file.
RECORD_PATTERNS = (
    *("*.json", "*.jsonl", "config.yaml", "report.html", "train.log"),
    *("tokenizer/**/*", "tensorboard/**/*"),
)
# So many checkpoints without a copy suggest that the store is slower than the run.
BACKLOG = 4

log = logging.getLogger(__name__)


class MirrorTakenError(UserError):
    """Another process has written to the mirror, so this one must not."""


def record_names(run_dir: Path) -> list[str]:
    """The files that go with the checkpoints. A restore writes the two that are left out."""
    paths = (path for pattern in RECORD_PATTERNS for path in run_dir.glob(pattern))
    names = {str(path.relative_to(run_dir)) for path in paths if path.is_file()}
    return sorted(name for name in names - {INDEX_NAME, SAVED_NAME} if "/." not in f"/{name}")


def checkpoint_names(run_dir: Path) -> list[str]:
    """The held ones come first, as the run's own need them. Then the newest."""
    held = (
        path
        for role in (BASE, REFERENCE)
        for path in sorted((run_dir / "checkpoints" / role).glob("**/step_*"))
        if step_in_name(path) is not None
    )
    return [str(path.relative_to(run_dir)) for path in (*held, *checkpoint_folders(run_dir))]


class Copier:
    """`may_replace` judges a mirror of this run that another machine wrote while it was out of
    reach. It is given that mirror's index.
    """

    def __init__(
        self,
        run_dir: Path,
        store: RemoteFolder,
        options: CheckpointOptions,
        may_replace: Callable[[MirrorIndex], bool] = lambda index: False,
    ) -> None:
        self.run_dir, self.store, self.options = run_dir, store, options
        self._may_replace, self._has_written = may_replace, False
        self._has_warned_of_backlog = False
        self.index = local_index(run_dir) or MirrorIndex(url=store.url)
        # Files of the checkpoint under way, with their checksums. A second try leaves them out.
        self._sent: dict[str, str] = {}
        # The digests of checkpoints that cannot be copied, by their names.
        self.damaged: dict[str, str | None] = {}

    def update(self) -> None:
        self._check_ownership()
        self._forget_lost_copies()
        # A summary speaks of the checkpoints that were there before it.
        has_ended = (self.run_dir / SUMMARY_NAME).exists()
        # This shuts out an earlier writer, before any file is sent.
        self._commit()
        while waiting := self.waiting():
            if len(waiting) >= BACKLOG and not self._has_warned_of_backlog:
                self._has_warned_of_backlog = True
                log.warning(
                    "%s: %d checkpoints wait for their copy, and stay on disk until they have one. "
                    "If the store cannot keep up, save less often.",
                    *(KEY, len(waiting)),
                )
            self._copy_checkpoint(waiting[0])
            self.prune()
        self._copy_records(with_summary=has_ended)
        self.prune()

    def waiting(self) -> list[Manifest]:
        """The checkpoints without a copy, in the order in which they get one.

        The best goes before the newest, or else a slow store would never get to it.
        """
        manifests = {}
        for name in checkpoint_names(self.run_dir):
            try:
                manifest = read_manifest(self.run_dir / name)
            except DamagedCheckpointError as damage:
                self._note_damage(name, None, damage)
                continue
            if self.damaged.get(name) != content_digest(manifest):
                self.damaged.pop(name, None)
                manifests[name] = manifest
        newest = next(filter(own_step, manifests), None)
        best = newest and f"checkpoints/{best_name(manifests[newest])}"
        names = sorted(manifests, key=lambda name: (own_step(name) > 0, name != best))
        return [manifests[name] for name in names if not self.index.has(name, manifests[name])]

    def _note_damage(self, name: str, digest: str | None, damage: Exception) -> None:
        # One that was pruned a moment ago is not damaged.
        if (self.run_dir / name).exists() and self.damaged.get(name, "") != digest:
            log.warning("%s: damaged checkpoint %s, so it is not copied.", KEY, damage)
            self.damaged[name] = digest

    def _check_ownership(self) -> None:
        remote = remote_index(self.store)
        if remote is None:
            self.index = MirrorIndex(url=self.store.url, run=self.index.run)
            self._sent.clear()
        elif remote.revision == self.index.revision:
            return
        elif self.index.has_written(remote):
            self.index = remote
        elif not self._has_written and not remote.newest_step:
            self.index = remote.model_copy(update={"run": self.index.run, "checkpoints": {}})
        elif not self._has_written and remote.run == self.index.run and self._may_replace(remote):
            self.index = remote
        else:
            raise MirrorTakenError(
                f"{KEY}: another process writes to {self.store.url}, so this one does not."
            )

    def _commit(self) -> None:
        """From here on the index counts, first in the mirror and then for pruning here."""
        index = self.index
        remote = remote_index(self.store)
        if remote is not None and not index.has_written(remote):
            raise StoreError(f"{KEY}: {self.store.url} has changed during the copy.")
        new = index.model_copy(update={"revision": new_id(), "next_revision": None}, deep=True)
        if remote is not None and remote == new.model_copy(update={"revision": remote.revision}):
            new = remote
        else:
            # What the mirror is known to hold, whether or not the write arrives.
            listed = {} if remote is None else remote.checkpoints
            index.checkpoints = {n: c for n, c in index.checkpoints.items() if listed.get(n) == c}
            index.revision = None if remote is None else remote.revision
            index.next_revision = new.revision
            self.index.keep_in(self.run_dir)
            with tempfile.TemporaryDirectory() as scratch:
                new.keep_in(Path(scratch))
                self.store.replace(Path(scratch, INDEX_NAME), INDEX_NAME)
            self._has_written = True
        new.keep_in(self.run_dir)
        self.index = new

    def _forget_lost_copies(self) -> None:
        """A rule of the bucket, or a person, may have deleted files. They are sent again."""
        sizes = {name: facts["size"] for name, facts in self.store.files().items()}
        self._sent = {name: digest for name, digest in self._sent.items() if name in sizes}
        self.index.records = {n: sum_ for n, sum_ in self.index.records.items() if n in sizes}
        for name in self.index.checkpoints.keys() & checkpoint_names(self.run_dir):
            try:
                manifest = read_manifest(self.run_dir / name)
            except DamagedCheckpointError:
                continue
            if self.index.has(name, manifest) and not _is_among(sizes, name, manifest):
                del self.index.checkpoints[name]

    def _copy_checkpoint(self, manifest: Manifest) -> None:
        assert manifest.folder is not None
        folder, name = manifest.folder, str(manifest.folder.relative_to(self.run_dir))
        if self.index.checkpoints.pop(name, None) is not None:
            # The same step was trained again, with another result.
            self._commit()
            self.store.remove(name)
        for file, facts in manifest.files.items():
            if self._sent.get(f"{name}/{file}") != facts["xxh3_128"]:
                try:
                    verify_files(folder, manifest, [file])
                except DamagedCheckpointError as damage:
                    return self._note_damage(name, content_digest(manifest), damage)
                self._check_ownership()
                self.store.upload(folder / file, f"{name}/{file}")
                self._sent[f"{name}/{file}"] = facts["xxh3_128"]
        # The metrics must reach as far as the checkpoint, before it counts.
        self._copy_records(with_summary=False)
        self.store.upload(folder / MANIFEST_NAME, f"{name}/{MANIFEST_NAME}")
        sizes = {path: facts["size"] for path, facts in self.store.files(name).items()}
        if not _is_among(sizes, name, manifest):
            self._sent.clear()
            raise StoreError(f"{KEY}: {self.store.url}/{name} did not arrive whole.")
        self.index.checkpoints[name] = MirroredCheckpoint(
            digest=content_digest(manifest),
            reason=save_reason(manifest, self.run_dir),
            best=best_name(manifest),
        )
        self._commit()
        self._sent.clear()
        log.debug("Copied %s to %s.", name, self.store.url)

    def _copy_records(self, with_summary: bool) -> None:
        newest = next(iter(checkpoint_folders(self.run_dir)), None)
        if ((newest and step_in_name(newest)) or 0) < self.index.newest_step:
            return  # The run trains those steps again, and has cut its metrics back.
        names = [name for name in record_names(self.run_dir) if name != SUMMARY_NAME]
        names += [SUMMARY_NAME] * with_summary
        for name in self.index.records.keys() - set(names):
            self.store.remove(name)
            del self.index.records[name]
        # The run may append to a file while it is sent.
        snapshot = self.run_dir / ".mirror-snapshot"
        try:
            for name in names:
                shutil.copyfile(self.run_dir / name, snapshot)
                if (digest := checksum(snapshot)) != self.index.records.get(name):
                    self.store.replace(snapshot, name)
                    self.index.records[name] = digest
        finally:
            snapshot.unlink(missing_ok=True)

    def prune(self) -> None:
        """By `keep`, as the run does. What the run still has stays in the mirror too."""
        copies = self.index.checkpoints
        reasons = [(Path(name), copies[name].reason) for name in self.index.own_checkpoints]
        # The run may have gone on to a best that has no copy yet.
        bests = [copies[name].best for name in self.index.own_checkpoints[:1]]
        for folder in surplus(reasons, self.options):
            if not (self.run_dir / folder).exists() and folder.name not in bests:
                del copies[str(folder)]
        self._commit()
        # Also the parts that a killed copy left.
        folders = {name.rpartition("/")[0] for name in self.store.files("checkpoints")}
        for name in filter(own_step, folders - self.index.checkpoints.keys()):
            # Without its manifest, no reader takes the rest for a checkpoint.
            self.store.remove(f"{name}/{MANIFEST_NAME}")
            self.store.remove(name)
            self._sent.clear()


def _is_among(sizes: dict[str, int], name: str, manifest: Manifest) -> bool:
    return f"{name}/{MANIFEST_NAME}" in sizes and all(
        sizes.get(f"{name}/{file}") == facts["bytes"] for file, facts in manifest.files.items()
    )
