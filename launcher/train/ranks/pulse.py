"""A small file in which a rank tells its parent which step it is in. No torch."""

import math
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# A step may take this many times as long as the slowest before it, as when a layer recompiles.
SLOWDOWN_ALLOWED = 10
_LAYOUT = struct.Struct("qqdd")


class Beat(NamedTuple):
    # The steps that were done when this start began to train.
    first_step: int
    # The latest that has begun.
    step: int
    # How long the rank may stay here. Infinite outside a step, and with no step to compare with.
    allowed_seconds: float
    # Of the slowest step so far.
    seconds_per_row: float


class Pulse:
    """Without a `path` nobody listens. `seconds_per_row` is what earlier starts have measured."""

    def __init__(self, path: Path | None = None, seconds_per_row: float = 0.0) -> None:
        self._path, self._seconds_per_row = path, seconds_per_row
        self._first_step: int | None = None

    @contextmanager
    def step(self, step: int, rows: int, is_typical: bool = True) -> Iterator[None]:
        """Only a typical step, which trains, says how long the later ones may take."""
        started = time.monotonic()
        self._write(step, SLOWDOWN_ALLOWED * self._seconds_per_row * rows or math.inf)
        try:
            yield
            seconds = time.monotonic() - started if is_typical else 0.0
            self._seconds_per_row = max(self._seconds_per_row, seconds / rows)
        finally:
            # After an error too, which may have a checkpoint to finish before it is reported.
            self._write(step, math.inf)

    def _write(self, step: int, allowed_seconds: float) -> None:
        if self._path is None:
            return
        is_first = self._first_step is None
        if self._first_step is None:
            self._first_step = step - 1
        beat = Beat(self._first_step, step, allowed_seconds, self._seconds_per_row)
        # In place, which takes microseconds. A failure must not leave a step open for ever.
        try:
            with self._path.open("wb" if is_first else "r+b") as file:
                file.write(_LAYOUT.pack(*beat))
        except OSError:
            with suppress(OSError):
                self._path.unlink()


def read_beat(path: Path) -> Beat | None:
    """None until the rank's first step begins."""
    with suppress(OSError, struct.error):
        return Beat(*_LAYOUT.unpack(path.read_bytes()))
    return None
