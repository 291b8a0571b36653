"""The process that copies a run to its mirror. It watches the folder, and no rank waits for it.

A line on its stdin asks for the last copy. It then says on stdout why a try has failed, and exits
with 0 once all is copied.
"""

import json
import logging
import math
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.mirror.copying import (
    Copier,
    MirrorTakenError,
    checkpoint_names,
    record_names,
)
from launcher.checkpoint.mirror.index import KEY, MirrorIndex
from launcher.checkpoint.mirror.restoring import Restorer
from launcher.checkpoint.pruning import prune_checkpoints
from launcher.checkpoint.run_folder import read_config_values, read_summary
from launcher.errors import UserError
from launcher.files.remote import RemoteFolder
from launcher.hiding import hide_in_text, private_variables, without_secrets
from launcher.launch.changes import learning_changes
from launcher.launch.messages import log_to_file, log_to_terminal
from launcher.launch.processes import STOP_SIGNALS, watch_parent
from launcher.options.checkpoint import CheckpointOptions
from launcher.store.manifest import checkpoint_folders, resumed_manifest

POLL_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
LONGEST_LAST_PAUSE_SECONDS = 5.0
# A store that stays down is mentioned this often.
REMINDER_SECONDS = 1800.0

log = logging.getLogger("launcher.launch.mirror_process")


class _Watcher:
    def __init__(self, run_dir: Path, options: CheckpointOptions) -> None:
        self.run_dir, self.options = run_dir, options
        self.copier: Copier | None = None
        self.copied_state: object = None
        self.failures, self.warned_at = 0, -math.inf

    def run(self) -> int:
        is_ending = False
        while True:
            pause = min(POLL_SECONDS * 2 ** min(self.failures, 10), LONGEST_PAUSE_SECONDS)
            if is_ending:
                time.sleep(min(pause, LONGEST_LAST_PAUSE_SECONDS))
            else:
                is_ending = bool(select.select([sys.stdin], [], [], pause)[0])
            try:
                self._update_if_changed(is_ending)
            except (UserError, OSError) as error:
                self.failures += 1
                if is_ending:
                    print(without_secrets(str(error)).replace("\n", " "), flush=True)
                    if isinstance(error, MirrorTakenError):
                        return 1
                else:
                    self._warn(
                        f"{error} The run goes on, and deletes no checkpoint until it is copied."
                    )
                continue
            if self.failures:
                log.info("%s: %s is up to date again.", KEY, self.options.mirror)
                self.failures, self.warned_at = 0, -math.inf
            if is_ending:
                return self._last_word()

    def _last_word(self) -> int:
        for folder in checkpoint_folders(self.run_dir)[:1]:
            name = f"checkpoints/{folder.name}"
            if self.copier is not None and name in self.copier.damaged:
                print(f"{KEY}: {folder} is damaged, so it was not copied.", flush=True)
                return 1
        return 0

    def _warn(self, message: str) -> None:
        if time.monotonic() - self.warned_at >= REMINDER_SECONDS:
            self.warned_at = time.monotonic()
            log.warning("%s", message)

    def _update_if_changed(self, is_ending: bool) -> None:
        state = self._state()
        if (state == self.copied_state and not is_ending) or not self._has_begun():
            return
        if self.copier is None:
            store = RemoteFolder(str(self.options.mirror), KEY)
            self.copier = Copier(self.run_dir, store, self.options, self._has_overtaken)
        self.copier.update()
        if is_ending and self._may_prune():
            prune_checkpoints(self.run_dir, self.options)
            self.copier.prune()
        self.copied_state = state

    def _may_prune(self) -> bool:
        """The run's own last pruning had to leave what had no copy yet."""
        if read_summary(self.run_dir).get("status", "failed") == "failed":
            return False
        # As in the loop: the way back from a series of skips is a checkpoint from before it.
        return not resumed_manifest(self.run_dir).progress.get("spike_skips_in_a_row")

    def _state(self) -> object:
        """Files that grow with each step wait for the next checkpoint."""
        names = (name for name in record_names(self.run_dir) if not name.startswith("tensorboard/"))
        steady = [name for name in names if not name.endswith((".jsonl", ".log"))]
        names_here = [*checkpoint_names(self.run_dir), *steady]
        with suppress(FileNotFoundError):
            return {name: (self.run_dir / name).stat().st_mtime_ns for name in names_here}
        return object()

    def _has_begun(self) -> bool:
        """The ranks have passed their checks, and have taken secrets out of an old run's files."""
        if not (self.run_dir / "tokenizer").is_dir():
            return False
        return not private_variables(read_config_values(self.run_dir).get("env") or {})

    def _has_overtaken(self, remote: MirrorIndex) -> bool:
        """Whether this folder has the same training as the mirror, at a later step."""
        if not checkpoint_folders(self.run_dir):
            return False
        if (own := resumed_manifest(self.run_dir)).step <= remote.newest_step:
            return False
        assert self.copier is not None
        restorer = Restorer(self.run_dir, self.copier.store, remote)
        theirs = restorer.fetch_manifest(remote.own_checkpoints[0])
        restorer.discard()
        return not learning_changes(*(StoredConfig.of(m.config).values for m in (theirs, own)))


def main(details: str) -> int:
    run_dir, options, names, parent, level = json.loads(details)
    # Slurm signals every process of a job, and the last checkpoint is yet to come.
    for number in (*STOP_SIGNALS, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    watch_parent(parent)
    hide_in_text({name: os.environ[name] for name in names})
    log_to_terminal(level)
    with log_to_file(Path(run_dir)):
        return _Watcher(Path(run_dir), CheckpointOptions(**options)).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
