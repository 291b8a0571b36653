"""A progress bar on a terminal, and a few plain lines anywhere else."""

import logging
import os
import sys
import threading
from collections import deque
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from time import monotonic
from typing import Any, TextIO

from launcher.files.metrics import HELD_OUT_PREFIXES, is_metric_name
from launcher.options.batch_sizes import BatchSizes
from launcher.units import count_text, duration_text

log = logging.getLogger(__name__)

PLAIN_LINES = 20
LONGEST_SILENCE_SECONDS = 60.0
REDRAW_SECONDS = 0.25
# Speed and time left look back over this many redraws, so they follow a change of pace.
PACE_WINDOW = 200


class ProgressDisplay:
    def __init__(
        self, first_step: int, total_steps: int, batch_sizes: BatchSizes | None = None
    ) -> None:
        self._total_steps = total_steps
        self._rows_in = (batch_sizes or BatchSizes([(1, 1)])).rows_in
        self._line_every = max(1, total_steps // PLAIN_LINES)
        self._marks: deque[tuple[float, int]] = deque(maxlen=PACE_WINDOW)
        self._started_at = monotonic()
        self._next_mark_at = self._next_line_at = 0.0
        self._latest: dict[str, Any] = {}
        self._bar = _Bar(first_step, total_steps) if _is_terminal() else None

    def show(self, line: dict[str, Any]) -> None:
        now, step = monotonic(), line["step"]
        if "loss" in line:
            self._latest = line
            if now >= self._next_mark_at:
                self._next_mark_at = now + REDRAW_SECONDS
                self._marks.append((now, step))
                self._draw(now)
            if (
                now >= self._next_line_at
                or step % self._line_every == 0
                or step == self._total_steps
            ):
                self._next_line_at = now + LONGEST_SILENCE_SECONDS
                level = logging.DEBUG if self._bar else logging.INFO
                log.log(level, "%s  %s", self._step_text(step), self._status(now, detailed=True))
        if keys := [key for key in line if key.startswith(HELD_OUT_PREFIXES)]:
            means = "  ".join(f"{key} {_mean_text(line[key])}" for key in keys)
            log.info("%s  %s", self._step_text(step), means)

    def close(self) -> None:
        if self._bar:
            self._draw(monotonic())
            self._bar.close()

    def _draw(self, now: float) -> None:
        if self._bar and self._latest:
            self._bar.draw(self._latest["step"], self._status(now))

    def _step_text(self, step: int) -> str:
        return f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}"

    def _status(self, now: float, detailed: bool = False) -> str:
        line = self._latest
        parts = [f"loss {_mean_text(line['loss'])}"]
        parts += [f"{key} {_mean_text(line[key])}" for key in line if is_metric_name(key)]
        if detailed and line.get("lr") is not None:
            parts.append(f"lr {line['lr']:.2e}")
        if detailed and line.get("grad_norm") is not None:
            parts.append(f"grad_norm {line['grad_norm']:.3f}")
        if line.get("passed_over"):
            parts.append("skipped (train.skip_steps)")
        elif line.get("skipped"):
            parts.append(f"skipped ({'spike' if line.get('spike') else 'overflow'})")
        if line.get("tokens_per_s") is not None:
            parts.append(f"{count_text(line['tokens_per_s'])} tokens/s")
        if detailed and line.get("tflops") is not None:
            parts.append(f"{line['tflops']:.3g} TFLOP/s")
        if detailed and line.get("mfu") is not None:
            parts.append(f"MFU {line['mfu']:.1%}")
        # The first step pays for warming up, so the pace is taken from its end.
        since, since_step = self._marks[0]
        if line["step"] >= self._total_steps:
            parts.append(f"took {duration_text(now - self._started_at)}")
        elif line["step"] > since_step:
            rows_done = self._rows_in(line["step"])
            seconds_per_row = (now - since) / (rows_done - self._rows_in(since_step))
            rows_left = self._rows_in(self._total_steps) - rows_done
            parts.append(f"{duration_text(seconds_per_row * rows_left)} left")
        return "  ".join(parts)


def _mean_text(mean: float | None) -> str:
    return "-" if mean is None else f"{mean:.4f}"


def _is_terminal() -> bool:
    return sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class _Bar:
    """While it is open, whatever this process prints or logs appears above it."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        from tqdm import tqdm

        # tqdm's own lock is a named semaphore, which a killed rank would leave behind.
        tqdm.set_lock(threading.RLock())
        tqdm.monitor_interval = 0
        self._bar = tqdm(
            total=total_steps,
            initial=first_step,
            file=sys.stderr,
            dynamic_ncols=True,
            ascii=" ╸━" if "utf" in (sys.stderr.encoding or "").lower() else " >=",
            bar_format="step {n}/{total} [{bar}] {desc}",
        )
        self._restore = ExitStack()
        above: dict[Any, Any] = {}
        for stream in (sys.stdout, sys.stderr):
            above[stream] = _AboveBar(stream, self._bar)
            self._restore.callback(above[stream].release)
        for logger in (logging.getLogger(), logging.getLogger("launcher")):
            for handler in logger.handlers:
                # Only a handler that holds its stream: one that looks it up finds ours anyway.
                if isinstance(handler, logging.StreamHandler):
                    stream = vars(handler).get("stream")
                    if stream in above:
                        handler.setStream(above[stream])
                        self._restore.callback(handler.setStream, stream)
        self._restore.enter_context(redirect_stdout(above[sys.stdout]))
        self._restore.enter_context(redirect_stderr(above[sys.stderr]))

    def draw(self, step: int, status: str) -> None:
        self._bar.n = step
        # A fixed width keeps the bar's end still. A closed terminal must not stop the run.
        with suppress(OSError):
            self._bar.set_description_str(status.ljust(42))

    def close(self) -> None:
        with suppress(OSError), self._restore:
            self._bar.close()


class _AboveBar:
    """A stream that lifts the bar, writes whole lines, and draws the bar again."""

    def __init__(self, stream: TextIO, bar: Any) -> None:
        self._stream, self._bar, self._unfinished = stream, bar, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._bar.get_lock():
            lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            if newline:
                self._bar.clear(nolock=True)
                self._stream.write(lines + newline)
                self._stream.flush()
                self._bar.refresh(nolock=True)
        return len(text)

    def release(self) -> None:
        self._stream.write(self._unfinished)
