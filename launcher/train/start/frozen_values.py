"""What is stored of a frozen model: the interface, and the pass that computes it."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from launcher.data.batches.loader import Data
from launcher.data.storage.cache import Cache
from launcher.engine.rank import Rank
from launcher.errors import StoppedError, TrainingError
from launcher.progress import showing_progress
from launcher.schema import Config
from launcher.train.ranks.stopping import StopRequest
from launcher.train.step.passes import Passes
from launcher.weights.reference import reference_noun

SECONDS_BETWEEN_SAVES = 60

log = logging.getLogger(__name__)


class FrozenValues(ABC):
    """All ranks call each method together."""

    def __init__(self, config: Config, rank: Rank, data: Data, stop: StopRequest | None) -> None:
        self.config, self.rank, self.data, self.stop = config, rank, data, stop
        self.cache = Cache(config.dataset.cache_dir)

    @abstractmethod
    def open(self, weights: list[Any]) -> None:
        """Finds what is stored of the model that `weights` names."""

    @abstractmethod
    def is_complete(self) -> bool:
        """Whether all is stored that the run will read."""

    @abstractmethod
    def compute(self, passes: Passes) -> None:
        """Stores what is missing. `passes` are those of the frozen model."""

    @abstractmethod
    def save(self) -> None:
        """Keeps what has been computed so far."""

    @abstractmethod
    def hand_to(self, scorer: Any) -> None:
        """Gives the run's scorer its values."""

    @contextmanager
    def passing_over(self, total: int) -> Iterator[Callable[[int], None]]:
        """A function to call with the rows done. It saves now and then, and stops when asked."""
        whose, rows = reference_noun(self.config), f"{total:,} {self.config.finetune.row_noun}s"
        is_first, stop = self.rank.index == 0, self.stop or StopRequest()
        time_limit = self.config.train.time_limit_minutes if self.stop else None
        saved_at = time.monotonic()

        def after_step(done: int) -> None:
            nonlocal saved_at
            show(done)
            is_late = time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES
            states = self.rank.gather_json([stop.signal, stop.is_due(time_limit), is_late])
            signals, dues, lates = zip(*states, strict=True)
            if done < total and any(dues):
                self.save()
                kept = f"The {whose}'s log-probabilities of {done:,} of {rows} are kept"
                raise _stopped(kept, next(filter(None, signals), None))
            if any(lates):
                self.save()
                saved_at = time.monotonic()

        if is_first:
            log.info("Computing the %s's log-probabilities of %s.", whose, rows)
        with showing_progress(whose.capitalize(), total, has_bar=is_first) as show:
            yield after_step
        self.save()

    def not_finite(self, problem: str) -> TrainingError:
        advice = " Try train.precision=bf16." * (self.config.train.precision == "fp16")
        return TrainingError(f"the {reference_noun(self.config)} {problem}.{advice}")


def _stopped(kept: str, signal: int | None) -> Exception:
    if signal is None:
        return TrainingError(
            f"train.time_limit_minutes has passed before training. {kept}, and the same command "
            "goes on from there."
        )
    log.info("%s.", kept)
    return StoppedError(signal)
