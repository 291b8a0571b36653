"""The tokens and seconds that a run took to reach a loss."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from launcher.report.comparing.trials import Trial
from launcher.report.runs import Curve, Run
from launcher.units import count_text, duration_text

# A summary's training loss is the mean of this many steps too.
SMOOTHED_STEPS = 10


class Cost(NamedTuple):
    tokens: float
    seconds: float

    @property
    def texts(self) -> tuple[str, str]:
        time = f"{self.seconds:.1f}s" if self.seconds < 60 else duration_text(self.seconds)
        return count_text(self.tokens), time


def loss_curve(run: Run, measure: str) -> Curve | None:
    """The validation loss from before the first step, or the training loss as a running mean."""
    if (curve := run.curves.get(measure)) is None:
        return None
    if measure == "loss":
        sums, ends = np.append(0, np.cumsum(curve.values)), np.arange(1, len(curve.values) + 1)
        starts = np.searchsorted(curve.steps, curve.steps - SMOOTHED_STEPS, "right")
        return Curve(curve.steps, (sums[ends] - sums[starts]) / (ends - starts))
    return run.from_step_zero(measure)


def common_target(contests: Sequence[Sequence[Trial]]) -> float | None:
    """A loss that every contest's best reaches, or for one contest, that half of its trials do."""
    if len(contests) > 1:
        return max(max(contest[0].losses) for contest in contests)
    losses = [max(trial.losses) for contest in contests for trial in contest if trial.has_result]
    return statistics.median_high(losses) if len(losses) > 1 else None


def cost_of_reaching(run: Run, measure: str, target: float) -> Cost | None:
    """Between two evaluations the loss is taken to fall in a straight line."""
    curve, tokens, speeds = (
        loss_curve(run, measure),
        *map(run.curves.get, ("tokens", "tokens_per_s")),
    )
    if curve is None or tokens is None or speeds is None:
        return None
    if not len(reached := np.flatnonzero(curve.values <= target * (1 + 1e-12))):
        return None
    around = [reached[0], max(reached[0] - 1, 0)]
    step = np.interp(target, curve.values[around], curve.steps[around])
    # With logging.every, the steps in between are taken to be like their neighbours.
    steps = np.arange(1, np.ceil(step) + 1)
    each_steps_tokens = np.interp(steps, tokens.steps, tokens.values) * np.minimum(
        1, step + 1 - steps
    )
    seconds = each_steps_tokens / np.interp(steps, speeds.steps, speeds.values)
    return Cost(float(each_steps_tokens.sum()), float(seconds.sum()))
