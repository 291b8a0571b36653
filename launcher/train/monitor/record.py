"""Writes each step's line to metrics.jsonl, and hands it to the terminal."""

import json
import logging
import math
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from launcher.files.metrics import METRICS_NAME, drop_lines_after
from launcher.schema import Config
from launcher.train.monitor.terminal import ProgressDisplay

log = logging.getLogger(__name__)


class Monitor:
    """Call `record` after every step. `first_step` is the number of steps already done."""

    def __init__(
        self,
        config: Config,
        run_dir: Path,
        *,
        first_step: int,
        total_steps: int,
        facts: dict[str, str],
    ) -> None:
        self._every = config.logging.every
        self._total_steps = total_steps
        width = max(map(len, facts), default=0)
        for label, text in facts.items():
            log.info("%-*s  %s", width, label, text)

        run_dir.mkdir(parents=True, exist_ok=True)
        path = run_dir / METRICS_NAME
        self.furthest_step = drop_lines_after(path, first_step)
        with ExitStack() as opened:
            self._file = opened.enter_context(path.open("ab"))
            display = ProgressDisplay(first_step, total_steps, config.train.batch_sizes)
            self._progress = opened.enter_context(closing(display))
            self._opened = opened.pop_all()

    def record(self, line: dict[str, Any], stands_out: bool = False) -> None:
        if stands_out or is_recorded(line, self._every, self._total_steps):
            self._file.write(f"{json.dumps(as_json(line))}\n".encode())
            self._file.flush()
        self._progress.show(line)

    def show_start(self, evaluations: dict[str, float]) -> None:
        """Shows the evaluation before the first step. The summary keeps it."""
        figures = {key.removeprefix("initial_"): value for key, value in evaluations.items()}
        self._progress.show({"step": 0, **figures})

    def flush(self) -> None:
        """Put every line on disk, so that no checkpoint is ahead of the record."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._opened.close()


def is_recorded(line: dict[str, Any], every: int, total_steps: int) -> bool:
    """Whether `logging.every` keeps the line."""
    step = line["step"]
    stands_out = "spike" in line or any(key.startswith("val_") for key in line)
    return bool(step % every == 0 or step == total_steps or stands_out)


def as_json(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in line.items()
    }
