"""Compares a run's folder with its mirror as it starts, and restores what the folder lacks.

Nothing in the mirror changes here, so a start that is refused later disturbs no running one.
"""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.checkpoint.branch import branch_step
from launcher.checkpoint.mirror.index import (
    KEY,
    MirrorIndex,
    local_index,
    new_id,
    own_step,
    remote_index,
)
from launcher.checkpoint.mirror.restoring import Restorer
from launcher.errors import UserError
from launcher.files.remote import RemoteFolder, StoreError
from launcher.store.manifest import (
    DamagedCheckpointError,
    Manifest,
    checkpoint_folders,
    last_saved_step,
    read_manifest,
)

# A run that has a checkpoint of its own waits no longer for the store's first answer.
PATIENCE_SECONDS = 15.0

# Raises UserError unless the run may go on from this checkpoint of the mirror. It is also given a
# folder with the mirror's records.
Check = Callable[[Manifest, Path], None]

log = logging.getLogger(__name__)


def meet_mirror(run_dir: Path, url: str, variables: Mapping[str, str], check: Check) -> None:
    """The caller holds the folder's lock. `variables` are the run's `env`."""
    if url.startswith("file://"):
        _check_local_place(Path(url.removeprefix("file://")), run_dir)
    known, newest = local_index(run_dir), _newest_here(run_dir)
    if known is not None and known.url != url:
        known = MirrorIndex(url=url, run=known.run)
    # Or it began from a mirror that was empty, and has not saved yet.
    is_unsaved = known is not None and known.revision is not None and not known.newest_step
    can_do_without = newest is not None or (is_unsaved and not last_saved_step(run_dir))
    with _environment(variables):
        try:
            store, remote = _ask(url, PATIENCE_SECONDS if can_do_without else None)
            if remote is None or not remote.newest_step:
                _try_writing(store)
                known = known or MirrorIndex(url=url)
                free = remote or MirrorIndex(url=url)
                free.model_copy(update={"run": known.run, "checkpoints": {}}).keep_in(run_dir)
                log.info("The mirror %s has no checkpoint yet.", url)
            else:
                _reconcile(Restorer(run_dir, store, remote), known, newest, check)
        except StoreError as error:
            if not can_do_without:
                raise StoreError(
                    f"{error} This folder has no checkpoint, and the mirror may have one, so the "
                    "run was not started. Start it again when the store works."
                ) from None
            log.warning("%s The run goes on from its own folder, and is copied later.", error)
            (known or MirrorIndex(url=url)).keep_in(run_dir)


def _check_local_place(place: Path, run_dir: Path) -> None:
    place, own = place.resolve(), run_dir.resolve()
    if place.is_relative_to(own) or own.is_relative_to(place):
        raise UserError(f"{KEY}: {place} and run_dir lie one within the other. Pick another disk")


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: before[name] for name in variables.keys() & before.keys()})


def _ask(url: str, seconds: float | None) -> tuple[RemoteFolder, MirrorIndex | None]:
    answer: Future[tuple[RemoteFolder, MirrorIndex | None]] = Future()

    def ask() -> None:
        try:
            store = RemoteFolder(url, KEY)
            answer.set_result((store, remote_index(store)))
        except Exception as error:
            answer.set_exception(error)

    # A daemon, as a client may try again for minutes.
    threading.Thread(target=ask, name="mirror", daemon=True).start()
    if not wait([answer], seconds).done:
        raise StoreError(f"{KEY}: {url} gave no answer within {seconds:g} seconds.")
    return answer.result()


def _try_writing(store: RemoteFolder) -> None:
    """A bucket that does not exist reads as an empty one."""
    name = f".trial-{new_id()}"
    with tempfile.NamedTemporaryFile() as empty:
        store.upload(Path(empty.name), name)
    store.remove(name)


def _newest_here(run_dir: Path) -> Manifest | None:
    """By the files' sizes. The ranks share out the reading of them."""
    for folder in checkpoint_folders(run_dir):
        with suppress(DamagedCheckpointError, OSError):
            manifest = read_manifest(folder)
            if all((folder / n).stat().st_size == f["bytes"] for n, f in manifest.files.items()):
                return manifest
    return None


def _reconcile(
    restorer: Restorer, known: MirrorIndex | None, newest: Manifest | None, check: Check
) -> None:
    run_dir, remote = restorer.run_dir, restorer.index
    has_own_past = bool(checkpoint_folders(run_dir) or last_saved_step(run_dir))
    if has_own_past and not _is_same_run(run_dir, known, remote):
        raise UserError(
            f"{KEY}: {remote.url} holds another run than {run_dir}, at step {remote.newest_step}. "
            "Give each run a mirror of its own"
        )
    step = 0 if newest is None else newest.step
    is_unchanged = known is not None and known.has_written(remote)
    is_copied = newest is not None and remote.has(f"checkpoints/step_{step}", newest)
    # Of two different checkpoints of one step, the later writer's counts.
    first_wanted = step + 1 if is_unchanged or is_copied else step
    wanted = [name for name in remote.own_checkpoints if own_step(name) >= first_wanted]
    if wanted or not (is_unchanged or is_copied):
        restorer.fetch_records()
        _check_newest(restorer, check)
    faults = restorer.restore(wanted)
    if len(faults) == len(wanted):
        if newest is None:
            raise UserError("\n".join([f"{KEY}: every checkpoint is damaged:", *map(str, faults)]))
        for fault in faults:
            log.warning("%s: damaged checkpoint %s.", KEY, fault)
    elif newest is not None:
        log.warning("%s was at step %d. It goes on from its mirror instead.", run_dir, step)
    remote.keep_in(run_dir)


def _is_same_run(run_dir: Path, known: MirrorIndex | None, remote: MirrorIndex) -> bool:
    if known is not None and known.run == remote.run:
        return True
    if branch_step(run_dir) is not None:
        return False  # It shares a checkpoint with its parent.
    for name in remote.own_checkpoints:
        with suppress(DamagedCheckpointError):
            if remote.has(name, read_manifest(run_dir / name)):
                return True
    return False


def _check_newest(restorer: Restorer, check: Check) -> None:
    """Before gigabytes are fetched."""
    for name in restorer.index.own_checkpoints:
        try:
            manifest = restorer.fetch_manifest(name)
        except DamagedCheckpointError:
            continue
        try:
            return check(manifest, restorer.staging)
        except UserError:
            restorer.discard()
            raise
