"""Tells a spike of the loss or the gradient from the noise of the steps before it."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Self

from launcher.train.state.progress import Progress

HISTORY_STEPS = 50
# With fewer steps behind it, a value is not judged.
FEWEST_NORMS, FEWEST_LOSSES = 5, 10
NORM_FACTOR = 5.0
# A loss has spiked when it is above the recent ones by both of these.
LOSS_JUMPS, SMALLEST_LOSS_RISE = 8.0, 0.5
MOST_SKIPS_IN_A_ROW = 20


@dataclass(frozen=True)
class Spike:
    """A step that stood out. A value that did not has no median here."""

    step: int
    loss: float
    grad_norm: float
    median_loss: float | None
    median_grad_norm: float | None
    skipped: bool

    @classmethod
    def not_finite(cls, step: int, loss: float, norm: float, skipped: bool) -> Self:
        return cls(step, loss, norm, None, None, skipped)

    def __str__(self) -> str:
        findings = []
        if not math.isfinite(self.loss):
            findings.append(f"the loss is {self.loss}")
        elif not math.isfinite(self.grad_norm):
            findings.append(f"the gradient's norm is {self.grad_norm}")
        if self.median_loss is not None:
            findings.append(f"the loss spiked to {self.loss:.4g}, from {self.median_loss:.4g}")
        if self.median_grad_norm is not None:
            times = self.grad_norm / self.median_grad_norm
            findings.append(
                f"the gradient's norm spiked to {self.grad_norm:.4g}, "
                f"{times:,.1f} times the recent median"
            )
        outcome = ". The update was skipped" * self.skipped
        return f"step {self.step}: {' and '.join(findings)}{outcome}."


class SpikeDetector:
    """Keeps its history in the progress. All ranks give it the same numbers, and so agree."""

    def __init__(self, progress: Progress, skip_factor: float | None) -> None:
        self.progress, self.skip_factor = progress, skip_factor or math.inf

    @property
    def norm_limit(self) -> float:
        """An update whose gradient's norm is above this is to be skipped."""
        usual = self._median_norm()
        return math.inf if usual is None else self.skip_factor * usual

    @property
    def has_skipped_too_many(self) -> bool:
        return self.progress.spike_skips_in_a_row >= MOST_SKIPS_IN_A_ROW

    def judge(self, step: int, loss: float, norm: float) -> Spike | None:
        """Takes a step's finite loss and norm into the history, unless it is skipped."""
        progress, usual_norm, skipped = self.progress, self._median_norm(), norm > self.norm_limit
        if usual_norm is not None and not (skipped or norm > NORM_FACTOR * usual_norm):
            usual_norm = None
        usual_loss = self._loss_before_spike(loss)
        if skipped:
            self._count_skip()
        else:
            progress.spike_skips_in_a_row = 0
            progress.usual_losses = [*progress.usual_losses, loss][-HISTORY_STEPS:]
            progress.usual_norms = [*progress.usual_norms, norm][-HISTORY_STEPS:]
        if usual_loss is None and usual_norm is None:
            return None
        progress.spikes += 1
        return Spike(step, loss, norm, usual_loss, usual_norm, skipped)

    def skip_not_finite(self, step: int, loss: float, norm: float) -> Spike:
        """It needs no history to judge by."""
        self.progress.spikes += 1
        self._count_skip()
        return Spike.not_finite(step, loss, norm, skipped=True)

    def _count_skip(self) -> None:
        self.progress.skipped_spikes += 1
        self.progress.spike_skips_in_a_row += 1

    def _median_norm(self) -> float | None:
        # A batch without labels, or a hinge that is met, has no gradient to compare with.
        norms = [norm for norm in self.progress.usual_norms if norm > 0]
        return median(norms) if len(norms) >= FEWEST_NORMS else None

    def _loss_before_spike(self, loss: float) -> float | None:
        losses = self.progress.usual_losses
        if len(losses) < FEWEST_LOSSES:
            return None
        # Unlike the losses' spread, their jumps from step to step do not grow as the loss falls.
        jump = median(abs(later - earlier) for earlier, later in pairwise(losses))
        usual = median(losses[-FEWEST_LOSSES:])
        return usual if loss - usual > max(LOSS_JUMPS * jump, SMALLEST_LOSS_RISE) else None
