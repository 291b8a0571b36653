"""Both sides of distillation, on a chunk of logits of this tensor rank's vocabulary.

A position's outcomes are the teacher's k likeliest tokens and, as one more, all the other tokens.
The KL over those k + 1 never exceeds that over the vocabulary, and is 0 where the models agree.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from launcher.devices.kernels.first_order import first_order

# Logits that are in fp32 at once. On a CPU they stay in the cache.
BLOCK_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25, "npu": 1 << 25}
# Stands for the logarithm of 0, whose differences would be NaN.
LOG_OF_ZERO = -1e30


def _blocks(logits: Tensor) -> Iterator[slice]:
    size = max(1, BLOCK_ELEMENTS[logits.device.type] // logits.shape[1])
    return (slice(at, min(at + size, len(logits))) for at in range(0, len(logits), size))


def _from_every_rank(own: Tensor, group: Any) -> Tensor:
    """[tensor rank, ...]"""
    if group.size() == 1:
        return own[None]
    gathered = own.new_empty(group.size() * len(own), *own.shape[1:])
    dist.all_gather_into_tensor(gathered, own.contiguous(), group)
    return gathered.view(-1, *own.shape)


class _Outcomes:
    """The softmax of some logits over the tokens `ids` and the rest."""

    def __init__(self, logits: Tensor, ids: Tensor, temperature: float, group: Any) -> None:
        self.width = width = logits.shape[1]
        # A spare column stands for the tokens of other ranks.
        columns = ids - group.rank() * width
        self.columns = columns.where((columns >= 0) & (columns < width), width)
        values = logits.new_empty(len(logits), width + 1, dtype=torch.float32)
        values[:, :width], values[:, width] = logits, -torch.inf
        if temperature != 1:
            values.div_(temperature)
        chosen = values.gather(1, self.columns)
        # The rest is summed, as 1 minus the chosen would lose all its digits where it is small.
        values.scatter_(1, self.columns, -torch.inf)
        largest = values.amax(dim=1, keepdim=True).clamp_(min=LOG_OF_ZERO)
        self.powers = values.sub_(largest).exp_()
        rest = self.powers.sum(dim=1, keepdim=True).log_().add_(largest)
        sums = torch.cat([chosen, rest], dim=1).clamp_(min=LOG_OF_ZERO)
        if group.size() > 1:
            sums = _from_every_rank(sums, group).logsumexp(dim=0)
        # From a token's power to its share of the rest.
        self.to_share = (largest - sums[:, -1:]).exp_()
        self.log_probabilities = sums.log_softmax(dim=1)

    def gradient_(self, slopes: Tensor) -> Tensor:
        """From that by each outcome's logit to that by each token's. It uses `powers` up."""
        self.powers.mul_(slopes[:, -1:] * self.to_share).scatter_(1, self.columns, slopes[:, :-1])
        return self.powers[:, : self.width]


@dataclass(frozen=True)
class TeacherOutcomes:
    """In place of labels, it hands the teacher's outcomes to `keep`, in the positions' order."""

    # Takes [position, k] ids and [position, k + 1] log-probabilities.
    keep: Callable[[Tensor, Tensor], None]
    # None keeps every token, and gives no ids.
    top_k: int | None
    # The tokens that the student has too.
    vocab_size: int
    temperature: float
    group: Any

    def __getitem__(self, rows: slice) -> Self:
        return self

    def losses_(self, logits: Tensor, weights: Tensor | None) -> Tensor:
        first_id = self.group.rank() * logits.shape[1]
        logits[:, max(0, self.vocab_size - first_id) :] = -torch.inf
        for rows in _blocks(logits):
            ids = self._likeliest(logits[rows], first_id)
            outcomes = _Outcomes(logits[rows], ids, self.temperature, self.group)
            self.keep(ids[:, :0] if self.top_k is None else ids, outcomes.log_probabilities)
        return logits.new_zeros(len(logits), dtype=torch.float32)

    def _likeliest(self, logits: Tensor, first_id: int) -> Tensor:
        if self.top_k is None:
            return torch.arange(self.vocab_size, device=logits.device).expand(len(logits), -1)
        count = min(self.top_k, self.vocab_size)
        values, ids = logits.topk(min(count, logits.shape[1]), sorted=False)
        if self.group.size() == 1:
            return ids
        values, ids = (
            _from_every_rank(each, self.group).transpose(0, 1).flatten(1)
            for each in (values.float(), ids + first_id)
        )
        # Stable, so that every rank settles a tie alike.
        return ids.gather(1, values.sort(dim=1, descending=True, stable=True).indices[:, :count])


@dataclass(frozen=True)
class StudentTargets:
    """In place of labels, it makes the loss that of distillation."""

    labels: Tensor
    # Gives what `TeacherOutcomes` kept for some `places`, on the labels' device.
    read: Callable[[np.ndarray], tuple[Tensor, Tensor]]
    places: np.ndarray
    # [position, 2]: it is filled with each position's KL and cross-entropy.
    terms: Tensor
    temperature: float
    weight: float
    group: Any

    def __getitem__(self, rows: slice) -> Self:
        labels, places, terms = self.labels[rows], self.places[rows], self.terms[rows]
        return replace(self, labels=labels, places=places, terms=terms)

    def losses_(self, logits: Tensor, weights: Tensor | None) -> Tensor:
        """Given `weights`, `logits` becomes the gradient of the losses' weighted sum."""
        for rows in _blocks(logits):
            self[rows]._block_(logits[rows], None if weights is None else weights[rows, None])
        divergence, cross_entropy = self.terms.unbind(1)
        return self.weight * self.temperature**2 * divergence + (1 - self.weight) * cross_entropy

    def _block_(self, logits: Tensor, weights: Tensor | None) -> None:
        ids, teachers = self.read(self.places)
        if not ids.shape[1]:
            ids = torch.arange(teachers.shape[1] - 1, device=ids.device).expand(len(ids), -1)
        soft = _Outcomes(logits, ids, self.temperature, self.group)
        hard = _Outcomes(logits, self.labels[:, None], 1.0, self.group)
        wanted = teachers.exp()
        self.terms[:, 0] = (wanted * (teachers - soft.log_probabilities)).sum(dim=1)
        self.terms[:, 1] = -hard.log_probabilities[:, 0]
        if weights is None:
            return
        slopes = soft.log_probabilities.exp() - wanted
        gradient = soft.gradient_(slopes * (weights * (self.weight * self.temperature)))
        missed = hard.log_probabilities[:, 1:].exp() * (weights * (1 - self.weight))
        logits.copy_(gradient.add_(hard.gradient_(torch.cat([-missed, missed], dim=1))))


class LossesOfLogits(torch.autograd.Function):
    """For a model that makes its logits itself. `scale` is what backward multiplies a loss by."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Any, scale: Tensor | None) -> Tensor:
        gradient = logits.clone()
        context.save_for_backward(gradient)
        return targets.losses_(gradient, None if scale is None else scale.expand(len(logits)))

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0], None, None
