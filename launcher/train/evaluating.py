"""When a run evaluates, and what it measures then."""

import math
from collections.abc import Mapping
from typing import Any

from launcher.data.batches.loader import Data
from launcher.errors import UserError
from launcher.optim.update import Updater
from launcher.options.stages import is_multiple
from launcher.train.best import BestEvaluation
from launcher.train.divergence import not_finite
from launcher.train.state.local_model import LocalModel
from launcher.train.state.progress import Progress
from launcher.train.step.evaluation import Sources, measure
from launcher.train.step.passes import Passes
from launcher.train.tasks.scoring import TaskScores

EVALUATIONS_PER_RUN = 5
FEWEST_STEPS_BETWEEN_EVALUATIONS = 10


class Evaluations:
    """All ranks call its methods together. It keeps the latest figures in the progress."""

    def __init__(
        self, state: LocalModel, passes: Passes, updater: Updater, data: Data, progress: Progress
    ) -> None:
        config = state.config
        self._state, self._passes, self._updater = state, passes, updater
        self._data, self._progress = data, progress
        self._validation = data.evaluation_steps("validation")
        self._tasks = TaskScores(config, state.rank) if config.train.tasks else None
        self.best = BestEvaluation(config, progress)
        self.best.note_tasks(self._tasks.digests if self._tasks else {})
        # Tasks need no validation data, but the loss does.
        goes_by_loss = config.checkpoint.best_metric.startswith("val_loss")
        self._can_judge = bool(self._validation or (self._tasks and not goes_by_loss))
        if config.train.early_stop and not self._can_judge:
            raise UserError(
                "train.early_stop: there is no validation data. Give dataset.val_path, or "
                "dataset.split with a second weight above 0"
            )
        self._every = config.train.eval_every
        if self._every is None:
            evenly = math.ceil(data.total_steps / EVALUATIONS_PER_RUN)
            self._every = max(evenly, FEWEST_STEPS_BETWEEN_EVALUATIONS)

    @property
    def has_data(self) -> bool:
        return bool(self._validation or self._tasks)

    def is_due_at(self, step: int) -> bool:
        return step == self._data.total_steps or is_multiple(step, self._every)

    def before_training(self) -> None:
        initial = self._figures("initial_val_loss", self._validation, self._tasks)
        self._progress.evaluations |= initial
        if self._can_judge:
            self.best.check_first(self._progress.evaluations)

    def validate(self, step: int) -> dict[str, float]:
        self.forget()
        return self._measure(step, "val_loss", self._validation, self._tasks)

    def test(self, step: int) -> dict[str, float]:
        return self._measure(step, "test_loss", self._data.evaluation_steps("test"))

    def judge(self, step: int, figures: Mapping[str, Any]) -> bool:
        """Whether they are the best so far."""
        return self._can_judge and self.best.judge(step, figures)

    def forget(self) -> None:
        """What is no longer measured would pass in the summary for a figure of these weights."""
        progress = self._progress
        progress.evaluations = {
            key: value for key, value in progress.evaluations.items() if key.startswith("initial_")
        }

    def _measure(
        self, step: int, key: str, sources: Sources, tasks: TaskScores | None = None
    ) -> dict[str, float]:
        """The held-out loss and metrics, of the raw weights and of the EMA's."""
        if not (sources or tasks):
            return {}
        state = self._state
        if state.replicas.gathers_in_forward:
            state.replicas.gather_weights()
        with state.trained_weights():
            means = self._figures(key, sources, tasks)
        if state.config.optimizer.has_ema:
            with state.ema_weights(self._updater):
                means |= self._figures(f"{key}_ema", sources, tasks)
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise not_finite(step, name, mean)
        self._progress.evaluations |= means
        return means

    def _figures(self, key: str, sources: Sources, tasks: TaskScores | None) -> dict[str, float]:
        means = measure(self._passes, sources, key)
        return means if tasks is None else means | tasks.measure(self._passes, key)
