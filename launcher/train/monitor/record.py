"""Writes each step's line to metrics.jsonl, and hands it to the terminal and the trackers."""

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
from launcher.train.monitor.trackers import TensorBoard, WeightsAndBiases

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
        furthest_step = drop_lines_after(path, first_step)
        self._trackers: list[TensorBoard | WeightsAndBiases] = []
        with ExitStack() as opened:
            self._file = opened.enter_context(path.open("ab"))
            if config.logging.tensorboard:
                board = TensorBoard(run_dir, first_step)
                self._trackers.append(opened.enter_context(closing(board)))
            if config.logging.wandb:
                settings = config.model_dump(mode="json")
                wandb = WeightsAndBiases(run_dir, settings, first_step, furthest_step)
                self._trackers.append(opened.enter_context(closing(wandb)))
            display = ProgressDisplay(first_step, total_steps, config.train.batch_sizes)
            self._progress = opened.enter_context(closing(display))
            self._opened = opened.pop_all()

    def record(self, line: dict[str, Any]) -> None:
        step = line["step"]
        stands_out = "val_loss" in line or "spike" in line
        if step % self._every == 0 or step == self._total_steps or stands_out:
            line = {key: _finite_or_none(value) for key, value in line.items()}
            self._file.write(f"{json.dumps(line)}\n".encode())
            self._file.flush()
            for tracker in self._trackers:
                tracker.record(line)
        self._progress.show(line)

    def show_start(self, evaluations: dict[str, float]) -> None:
        """Shows the validation loss before the first step. The summary keeps it."""
        if (loss := evaluations.get("initial_val_loss")) is not None:
            self._progress.show({"step": 0, "val_loss": loss})

    def flush(self) -> None:
        """Put every line on disk, so that no checkpoint is ahead of the record."""
        os.fsync(self._file.fileno())
        for tracker in self._trackers:
            tracker.flush()

    def close(self) -> None:
        self._opened.close()


def _finite_or_none(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
