"""Finds a hung rank from outside, where no other rank may be waiting for it."""

import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from launcher.train.ranks.pulse import Beat

# A longer gap between two looks means that the parent was suspended, and the ranks with it.
LONGEST_TICK_SECONDS = 1.0


class HangWatch:
    """Only a training step and a stopped process have a limit.

    So preparing data, compiling for the first step, evaluating and saving may take any time.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout = timeout_seconds
        self._looked_at = time.monotonic()
        # For each rank, what it was last seen in, and for how many seconds.
        self._states: dict[str, tuple[tuple[Beat | None, bool], float]] = {}

    def look(
        self, processes: Mapping[str, psutil.Process | None], beats: Mapping[str, Beat]
    ) -> str | None:
        """What is wrong, if a rank hangs."""
        now = time.monotonic()
        tick, self._looked_at = min(now - self._looked_at, LONGEST_TICK_SECONDS), now
        frozen, late = [], []
        for name, process in processes.items():
            beat, is_stopped = state = beats.get(name), _is_stopped(process)
            earlier, seconds = self._states.get(name, (None, 0.0))
            seconds = seconds + tick if state == earlier else 0.0
            self._states[name] = state, seconds
            if is_stopped:
                frozen.append((name, seconds))
            elif beat is not None and seconds > max(self._timeout, beat.allowed_seconds):
                late.append(f"step {beat.step} has not ended for {seconds:.0f} s")
        for name, seconds in frozen:
            if late or seconds > self._timeout:
                return f"rank {name} has been frozen for {seconds:.0f} s"
        return next(iter(late), None)


def _is_stopped(process: psutil.Process | None) -> bool:
    with suppress(psutil.Error):
        return process is not None and process.status() == psutil.STATUS_STOPPED
    return False
