"""The term that a model on transformers' layers adds to its own loss, such as a router's."""

from typing import Any

import torch
from torch import Tensor

from launcher.engine.rank import Rank


class AddedLoss:
    """The mean over the samples, each weighed by its labels, so that the layout changes nothing."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.mean = torch.zeros(1, device=rank.device)
        self._divisor = self._labels = torch.ones_like(self.mean)

    def begin_step(self, divisor: Tensor, labels: Tensor) -> None:
        """The objective's sum is divided by its `divisor`, which need not count labels."""
        self._divisor, self._labels = divisor, labels
        self.mean = torch.zeros_like(self.mean)

    def total(self, chunk: Any, *unused: object) -> Tensor:
        """What is added to the sum of a micro-batch's main loss."""
        share = chunk.added_loss / self._labels
        self.mean += share.detach()
        return (share * self._divisor)[0]

    def end_step(self) -> dict[str, Tensor]:
        self.rank.sum_over_ranks(self.mean)
        return {"added_loss": self.mean[0]}
