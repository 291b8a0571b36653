"""Keeps the copying process beside a run, and waits for its last copy."""

import json
import logging
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.checkpoint.mirror.index import KEY, local_index
from launcher.checkpoint.run_folder import read_summary
from launcher.errors import TrainingError
from launcher.launch.cluster import find_placement
from launcher.launch.messages import note_in_log
from launcher.launch.processes import STOP_SIGNALS, StopSignals
from launcher.schema import Config
from launcher.store.manifest import checkpoint_folders

POLL_SECONDS = 0.1
REVIVAL_SECONDS = 30.0

log = logging.getLogger(__name__)


@contextmanager
def mirroring(config: Config) -> Iterator[None]:
    """The caller holds the folder's lock."""
    if config.checkpoint.mirror is None:
        yield
        return
    run_dir = Path(str(config.run_dir))
    with closing(_CopyingProcess(config)) as process:
        try:
            yield
        except TrainingError:
            # A rank must not keep the others waiting to hear of its failure.
            if config.parallel.nnodes == 1 and find_placement() is None:
                _end(process, config, is_hurried=True)
            raise
        summary = read_summary(run_dir)
        is_signalled = bool(summary.get("signal")) and summary["status"] != "finished"
        if is_signalled and "SUBMITIT_FOLDER" in os.environ:
            return  # The job must be requeued before its time is up. Then it copies the rest.
        _end(process, config, is_signalled)


class _CopyingProcess:
    """It is started again if it dies, as the run may have weeks to go."""

    def __init__(self, config: Config) -> None:
        options = config.checkpoint.model_dump(include={"mirror", "keep", "keep_every"})
        level = logging.getLogger("launcher").level or logging.INFO
        self._details = json.dumps([config.run_dir, options, list(config.env), os.getpid(), level])
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._variables = {**os.environ, **config.env, "PYTHONPATH": search_path}
        self._child = self._start()
        self._is_ending = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="mirror", daemon=True)
        self._keeper.start()

    def _start(self) -> "subprocess.Popen[bytes]":
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGUSR2))
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "launcher.launch.mirror_process", self._details],
                env=self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _keep_alive(self) -> None:
        while not self._is_ending.wait(REVIVAL_SECONDS):
            self._revive()

    def _revive(self) -> None:
        if (status := self._child.poll()) is not None:
            log.warning("%s: the copying process ended with %d, and starts again.", KEY, status)
            self._reap()
            self._child = self._start()

    def _stop_keeper(self) -> None:
        self._is_ending.set()
        self._keeper.join()

    def _reap(self) -> None:
        with self._child:
            self._child.kill()

    def close(self) -> None:
        self._stop_keeper()
        self._reap()

    def last_copy(self, seconds: float, is_hurried: bool, signals: StopSignals) -> str | None:
        """What went wrong, if anything. A hurried run does not try again after a failure."""
        self._stop_keeper()
        self._revive()
        child, deadline, cause = self._child, time.monotonic() + seconds, None
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):
            child.stdin.write(b"\n")
        while time.monotonic() < deadline:
            if select.select([child.stdout], [], [], POLL_SECONDS)[0]:
                if not (line := child.stdout.readline()):
                    ended = f"{KEY}: the copying process ended with {child.wait()}."
                    return (cause or ended) if child.returncode else None
                if cause is None and not is_hurried:
                    log.info("The copy has failed, and is tried for %g minutes.", seconds / 60)
                cause = line.decode(errors="replace").strip()
            if signal.SIGINT in signals.received:
                return f"{KEY}: Ctrl-C ended the copy."
            if cause and (is_hurried or signals.received):
                return cause
        return cause or f"{KEY}: the copy took longer than checkpoint.mirror_wait_minutes."


def _end(process: _CopyingProcess, config: Config, is_hurried: bool) -> None:
    """A run that has ended well fails if its mirror lacks the result."""
    options, run_dir = config.checkpoint, Path(str(config.run_dir))
    if not checkpoint_folders(run_dir):
        return
    log.info("Copying to %s. Ctrl-C stops the copy.", options.mirror)
    with StopSignals() as signals:
        cause = process.last_copy(options.mirror_wait_minutes * 60, is_hurried, signals)
    if cause is not None:
        message = _without_last_copy(cause, run_dir)
        if not (is_hurried or signals.received):
            note_in_log(run_dir, message)
            raise TrainingError(message)
        log.warning("%s", message)
    for number in signals.received[:1]:
        signal.raise_signal(number)


def require_last_copy(config: Config, summary: dict[str, Any], cause: str) -> None:
    """For a run whose ranks were lost after its end, and with them the copying process."""
    run_dir = Path(summary["run_dir"])
    if config.checkpoint.mirror is not None and not summary.get("signal"):
        index = local_index(run_dir)
        if index is None or index.newest_step < summary["step"]:
            raise TrainingError(_without_last_copy(f"{cause.rstrip('.')}.", run_dir))


def _without_last_copy(cause: str, run_dir: Path) -> str:
    index = local_index(run_dir)
    reached = f"step {index.newest_step}" if index and index.newest_step else "no checkpoint"
    return (
        f"{cause} The run is saved in {run_dir}, and has copied {reached}. "
        "The same command copies the rest."
    )
