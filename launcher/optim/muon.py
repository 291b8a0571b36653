"""Muon: momentum that Newton-Schulz's iteration has made nearly orthogonal."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.optim.algorithm import MatrixAlgorithm, Step
from launcher.options.optimizer import MuonOptions

SMALLEST_NORM = 1e-7


class Muon(MatrixAlgorithm[MuonOptions]):
    def coefficients(self, step: Step) -> dict[str, float]:
        return {
            "momentum": self.options.momentum,
            "new_momentum": 1 - self.options.momentum,
            "kept_weight": 1 - step.lr * step.weight_decay,
            "lr": step.lr,
        }

    def direction(self, grad: Tensor, state: Mapping[str, Tensor], c: Any) -> Tensor:
        mean = state["momentum_buffer"].lerp_(grad, c.new_momentum)
        return grad.lerp_(mean, c.momentum) if self.options.nesterov else mean

    def transform(self, matrices: Tensor, step: Step) -> Tensor:
        scale = self.options.scale_of(*matrices.shape[1:])
        return orthogonalized(matrices, self.options.iterations()).mul_(scale)

    def update(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], c: Any) -> None:
        weight.mul_(c.kept_weight).sub_(grad, alpha=c.lr)


def orthogonalized(matrices: Tensor, iterations: Sequence[Sequence[float]]) -> Tensor:
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(SMALLEST_NORM)
    for a, b, c in iterations:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
