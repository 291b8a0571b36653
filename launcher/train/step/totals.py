"""Adds a step's scores up over micro-batches and ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.devices.hardware import peak_memory_bytes
from launcher.engine.rank import Rank
from launcher.train.objectives.base import Score, Scorer

# Tokens are summed in two parts, because fp32 counts exactly only up to 16 million.
TOKENS_IN_HIGH_PART = 4096


@dataclass(frozen=True)
class Summed:
    """The two sums of a mean, on the host."""

    total: float = 0.0
    count: float = 0.0

    def __add__(self, other: "Summed") -> "Summed":
        return Summed(self.total + other.total, self.count + other.count)

    @property
    def mean(self) -> float:
        return self.total / self.count


@dataclass(frozen=True)
class Totals:
    """Sums over the global batch, the same on every rank."""

    loss_sum: float
    count: float
    metric_sums: Mapping[str, Summed]
    tokens: int
    # What the gradients were divided by. It is `count` if the objective knows that beforehand.
    divisor: float
    # For each flag, read after backward, whether any rank raised it.
    flags: tuple[bool, ...]
    # What the model's own parts report of a training step.
    figures: Mapping[str, float]
    # The most that any rank has held so far.
    peak_memory_bytes: int

    @property
    def loss(self) -> float:
        return self.loss_sum / self.count if self.count else self.loss_sum

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric that counted anything."""
        return {name: sums.mean for name, sums in self.metric_sums.items() if sums.count}


class Adder:
    """Makes Totals with one collective and one wait for the device, however many metrics."""

    def __init__(self, rank: Rank, scorer: Scorer, context_ranks: int) -> None:
        self.rank, self.scorer = rank, scorer
        self.metric_names = scorer.metric_names
        # This many ranks report the same score.
        self.copies = context_ranks if scorer.scores_whole_rows else 1

    @torch.no_grad()
    def add_up(
        self,
        scores: Sequence[Score],
        tokens: int,
        divisor: Tensor,
        flags: Sequence[bool],
        figures: Mapping[str, Tensor],
    ) -> Totals:
        """Every rank calls it. One that does not speak for its replica gives no `scores`.

        `figures` are scalars that are the same on all ranks, and only come along to the host.
        """
        names = self._agreed_names(scores)
        # The loss, the metrics, and last the token accuracy, which only an evaluation has.
        size = 2 * (2 + len(names))
        # A place for each rank, so that a sum can carry a maximum.
        peaks = [0] * self.rank.world_size
        peaks[self.rank.index] = peak_memory_bytes(self.rank.device)
        from_host = [*[0] * size, *peaks, *divmod(tokens, TOKENS_IN_HIGH_PART), *flags]
        sums = on_device(from_host, self.rank.device)
        if scores:
            rows = torch.stack([self._as_row(score, names) for score in scores])
            sums[: rows.shape[1]] = rows.sum(0)
        self.rank.sum_over_ranks(sums)

        values = torch.cat([sums, divisor, *(each[None] for each in figures.values())]).tolist()
        values, fetched = values[: len(sums) + 1], values[len(sums) + 1 :]
        loss, *metrics, accuracy = (Summed(*values[at : at + 2]) for at in range(0, size, 2))
        built_in = {"token_accuracy": accuracy} if accuracy.count else {}
        high_part, low_part, *raised, divided_by = values[size + len(peaks) :]
        return Totals(
            loss_sum=loss.total,
            count=loss.count,
            metric_sums=built_in | dict(zip(names, metrics, strict=True)),
            tokens=int(high_part * TOKENS_IN_HIGH_PART + low_part),
            divisor=divided_by,
            flags=tuple(map(bool, raised)),
            figures=dict(zip(figures, fetched, strict=True)),
            peak_memory_bytes=int(max(values[size : size + len(peaks)])),
        )

    def _as_row(self, score: Score, names: Sequence[str]) -> Tensor:
        means = [score.loss, *(score.metrics[name] for name in names)]
        means += [] if score.token_accuracy is None else [score.token_accuracy]
        parts = [part for mean in means for part in (mean.total, mean.count)]
        return torch.stack(parts) / self.copies

    def _agreed_names(self, scores: Sequence[Score]) -> tuple[str, ...]:
        """Only the last stage sees scores, so names that were not declared are sent round once."""
        seen = [list(score.metrics) for score in scores]
        if self.metric_names is None:
            seen = [names for of_rank in self.rank.gather_json(seen) for names in of_rank]
            self.metric_names = tuple(seen[0])
        for names in seen:
            if set(names) != set(self.metric_names):
                raise self.scorer.error(
                    f"gave the metrics {list(self.metric_names)}, and then {names}. Return the "
                    "same names each time, even where there is nothing to count"
                )
        return self.metric_names


def on_device(values: Sequence[float], device: torch.device) -> Tensor:
    """The values in fp32, sent without waiting for the device."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
