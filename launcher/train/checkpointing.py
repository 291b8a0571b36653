"""When a run saves, and when its checkpoints are announced and pruned."""

import time
from dataclasses import asdict
from pathlib import Path

from launcher.options.stages import is_multiple
from launcher.train.callbacks.calling import Callbacks
from launcher.train.state.progress import Progress
from launcher.train.state.saving import Saver


class Checkpointing:
    """All ranks call its methods together."""

    def __init__(self, saver: Saver, progress: Progress, callbacks: Callbacks) -> None:
        self._saver, self._progress, self._callbacks = saver, progress, callbacks
        self._saved_at = time.monotonic()
        # The checkpoint that was begun last, until the callbacks have heard of it.
        self._unannounced: Path | None = None

    def is_due_at(self, step: int) -> bool:
        options = self._saver.options
        return is_multiple(step, options.every) or options.keeps_for_good(step)

    def is_due_by_clock(self) -> bool:
        minutes = self._saver.options.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= minutes * 60

    def save(self, total_steps: int) -> None:
        self.publish()
        progress = self._progress
        progress.callbacks = self._callbacks.states()
        self._saver.save(progress.step, total_steps, asdict(progress))
        self._unannounced = self._saver.root / f"step_{progress.step}"
        if not self._saver.options.async_save:
            self.publish()
        self._saved_at = time.monotonic()

    def publish(self) -> None:
        self._saver.publish()
        checkpoint, self._unannounced = self._unannounced, None
        if checkpoint is not None:
            self._callbacks.call("on_save", checkpoint)

    def prune(self) -> None:
        # If a series of skips ends the run, the way back is a checkpoint from before it.
        if not self._progress.spike_skips_in_a_row:
            self._saver.prune()
