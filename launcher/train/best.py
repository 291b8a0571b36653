"""Follows one validation metric, for `checkpoint.keep_best` and `train.early_stop`."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

from launcher.errors import UserError, did_you_mean
from launcher.schema import Config
from launcher.train.state.progress import Progress

log = logging.getLogger(__name__)


def start_anew(config: Config, progress: Progress) -> None:
    """For a resume after which the best so far would not compare with the evaluations to come."""
    if progress.best and (config.checkpoint.keep_best or config.train.early_stop):
        log.info(
            "Only evaluations after step %d count for the best checkpoint, as earlier ones are "
            "not comparable.",
            progress.step,
        )
    progress.best = None


class BestEvaluation:
    """Keeps its state in the progress. All ranks give it the same numbers, and so agree."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._options, self._patience = config.checkpoint, config.train.early_stop
        self._config, self._progress = config, progress

    @property
    def has_stopped_gaining(self) -> bool:
        best = self._progress.best
        return bool(best and self._patience and best["evaluations_since"] >= self._patience)

    def note_tasks(self, digests: dict[str, str]) -> None:
        """Forgets the figures of each task that has changed, or is no longer scored."""
        progress = self._progress
        changed = [name for name, was in progress.task_digests.items() if digests.get(name) != was]

        def is_outdated(key: str) -> bool:
            # A filter's name may follow the task's.
            return any(f"{key.partition('/')[2]}/".startswith(f"{name}/") for name in changed)

        progress.evaluations = {k: v for k, v in progress.evaluations.items() if not is_outdated(k)}
        progress.task_digests = digests
        if is_outdated(self._options.best_metric):
            start_anew(self._config, progress)

    def check_first(self, initial: Mapping[str, float]) -> None:
        """By the evaluation before training, so that a typo does not wait for the next one."""
        names = [key.removeprefix("initial_") for key in initial]
        if names and not self._config.train.callbacks:
            of_ema = [re.sub("/|$", r"_ema\g<0>", name, count=1) for name in names]
            self._check_metric(dict.fromkeys(names + of_ema * self._config.optimizer.has_ema))

    def _check_metric(self, figures: Mapping[str, Any]) -> None:
        if (metric := self._options.best_metric) not in figures:
            known = [key for key in figures if key.startswith("val_")]
            hint = did_you_mean(metric, figures) or f" It gives {', '.join(known)}."
            raise UserError(f"checkpoint.best_metric: an evaluation gives no {metric}.{hint}")

    def judge(self, step: int, figures: Mapping[str, Any]) -> bool:
        """Takes an evaluation's figures, and says whether they are the best so far."""
        metric, best = self._options.best_metric, self._progress.best
        if best is None:
            self._check_metric(figures)
        # A metric that was not finite has been left out.
        value, sign = figures.get(metric, math.nan), 1 if self._options.lower_is_better else -1
        if math.isfinite(value) and (best is None or sign * value < sign * best["value"]):
            best = {"metric": metric, "step": step, "value": value, "evaluations_since": 0}
            best["figures"] = {k: v for k, v in figures.items() if k.startswith("val_")}
        elif best is not None:
            best = best | {"evaluations_since": best["evaluations_since"] + 1}
        self._progress.best = best
        return best is not None and best["step"] == step
