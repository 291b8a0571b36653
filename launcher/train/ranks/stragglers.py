"""Names a rank that is steadily slower than those that do the same work.

A step takes equally long on every rank, since they wait for each other. So each rank times what
it does alone: reading its batches, and its forward passes.
"""

import logging
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from launcher.engine.rank import Rank
from launcher.train.monitor.phases import mark_time

# A rank is named if it is slow in nearly all of this many steps.
STEPS_COMPARED = 20
EXCEPTIONS_ALLOWED = 2
# It is slow in a step if it takes this many times as long, and that costs more than a busy
# machine's jitter.
SLOW_RATIO = 1.25
NOTICEABLE_SECONDS = 0.02

log = logging.getLogger(__name__)


class Work(NamedTuple):
    """One rank's, in one step."""

    seconds: float
    # With the padding, which takes time too.
    tokens: int

    @property
    def pace(self) -> float:
        return self.seconds / self.tokens


class Stragglers:
    """All ranks call `end_step` together. Only ranks of one pipeline `stage` are compared."""

    def __init__(self, rank: Rank, stage: int) -> None:
        self._rank, self._stage = rank, stage
        self._spans: list[tuple[Any, Any]] = []
        self._tokens = 0
        self._steps: list[Work] = []
        self._named: set[int] = set()

    @contextmanager
    def timing(self, tokens: int = 0) -> Iterator[None]:
        if self._rank.world_size == 1:
            yield
            return
        start = mark_time(self._rank.device)
        yield
        self._spans.append((start, mark_time(self._rank.device)))
        self._tokens += tokens

    def end_step(self) -> None:
        """Call it once the device has finished the step's passes."""
        if self._rank.world_size == 1:
            return
        seconds = sum(start.elapsed_time(end) for start, end in self._spans if end.query()) / 1000
        self._steps.append(Work(seconds, max(1, self._tokens)))
        self._spans, self._tokens = [], 0
        if len(self._steps) == STEPS_COMPARED:
            steps, self._steps = self._steps, []
            reports = self._rank.gather_json([os.uname().nodename, self._stage, steps])
            if self._rank.index == 0:
                self._warn(reports)

    def _warn(self, reports: list[Any]) -> None:
        stages: dict[int, dict[int, list[Work]]] = {}
        for number, (_, stage, steps) in enumerate(reports):
            stages.setdefault(stage, {})[number] = [Work(*each) for each in steps]
        for peers in stages.values():
            for number, ratio in slow_ranks(peers).items():
                if number not in self._named:
                    self._named.add(number)
                    log.warning(
                        "rank %d on %s is steadily slower than the others, which wait for it. Over "
                        "%d steps, its batches and forward passes took %.1f times as long.",
                        *(number, reports[number][0], STEPS_COMPARED, ratio),
                    )


def slow_ranks(peers: Mapping[int, Sequence[Work]]) -> dict[int, float]:
    """For each rank that is slow, how many times the usual time it takes for a token."""
    # The lower median, so that one of two ranks is compared with the other.
    usual = [
        statistics.median_low(w.pace for w in step) for step in zip(*peers.values(), strict=True)
    ]
    found = {}
    for number, steps in peers.items():
        ratios = [
            work.pace / pace
            for work, pace in zip(steps, usual, strict=True)
            if work.pace > SLOW_RATIO * pace > 0
            if work.seconds - pace * work.tokens > NOTICEABLE_SECONDS
        ]
        if len(ratios) >= len(steps) - EXCEPTIONS_ALLOWED:
            found[number] = statistics.median(ratios)
    return found
