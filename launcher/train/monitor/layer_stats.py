"""`logging.layer_stats`: the norm of each layer's weights, gradient and update."""

import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from launcher.optim.kernels.base import sum_type
from launcher.optim.update import Updater

# The path of a numbered module: decoder.layers.3, or transformer.h.3 on transformers' layers.
NUMBERED = re.compile(r".*?\.\d+(?=\.)")


def layer_of(name: str) -> str:
    """A tensor outside the numbered layers stands for its own module."""
    return found[0] if (found := NUMBERED.match(name)) else name.rpartition(".")[0] or name


def _in_model_order(layer: str) -> tuple[bool, bool, str, int]:
    stack, _, number = layer.rpartition(".")
    if number.isdecimal():
        return True, False, stack, int(number)
    return "embed" not in layer, True, layer, 0


class LayerStats:
    """All ranks call its methods together. Only trained tensors count."""

    def __init__(self, updater: Updater, every: int) -> None:
        self._updater, self._every = updater, every
        self._slots = [slot for slot in updater.slots if slot.counted]
        self._layers = sorted(set(map(layer_of, updater.rules)), key=_in_model_order)
        rows = {layer: row for row, layer in enumerate(self._layers)}
        self._row_of = {name: rows[layer_of(name)] for name in updater.rules}
        self._before: list[Tensor] | None = None

    def before_update(self, step: int) -> None:
        self._updater.gradient_norms = None
        if step % self._every == 0:
            # On the host, because the device may have no room for a second copy.
            self._before = [slot.weight.to("cpu", copy=True) for slot in self._slots]

    def after_update(self) -> dict[str, float]:
        """All three norms on every Nth step, and nothing on the others."""
        if self._before is None:
            return {}
        before, self._before, rank = self._before, None, self._updater.rank
        squares = torch.zeros(2, len(self._layers), dtype=sum_type(rank.device), device=rank.device)
        for slot, old in zip(self._slots, before, strict=True):
            change = old.to(slot.weight.device).sub_(slot.weight)
            norms = torch.stack([slot.weight.norm(), change.norm()]).to(squares)
            squares[:, self._row_of[slot.name]] += norms.square()
        rank.sum_over_ranks(squares)
        weights, updates = squares.sqrt().tolist()
        figures = self._named("weight_norm", weights) | self.gradient_norms()
        return figures | self._named("update_norm", updates)

    def gradient_norms(self) -> dict[str, float]:
        """Of the latest update, which has summed them anyway. Nothing if it was not tried."""
        if (norms := self._updater.gradient_norms) is None:
            return {}
        squares = np.bincount(list(self._row_of.values()), weights=np.square(norms))
        return self._named("grad_norm", np.sqrt(squares).tolist())

    def _named(self, prefix: str, values: Iterable[float]) -> dict[str, float]:
        pairs = zip(self._layers, values, strict=True)
        return {f"{prefix}/{layer}": value for layer, value in pairs}
