"""The update in torch's multi-tensor operations, for any device and any memory order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.optim.algorithm import Algorithm, Step
from launcher.optim.kernels.base import Kernel, SlotWithState, StorageFormat

# The most elements worked on at once, which bounds the temporaries. On CPU they stay in cache.
BUCKET_SIZE = 1 << 24
CPU_BUCKET_SIZE = 1 << 19

# One tensor from each piece in a bucket.
Column = Sequence[Tensor]


class Tensors:
    """A list of tensors that takes the arithmetic of one."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Tensors:
        operands = [value.tensors if isinstance(value, Tensors) else value for value in arguments]
        if "alpha" in keywords and not isinstance(arguments[0], Tensors):
            operands[0] *= keywords.pop("alpha")
        result = getattr(torch, f"_foreach_{name}")(self.tensors, *operands, **keywords)
        return self if name.endswith("_") else Tensors(result)

    def __getattr__(self, name: str) -> Callable[..., Tensors]:
        return lambda *arguments, **keywords: self._call(name, *arguments, **keywords)

    __add__ = __radd__ = partialmethod(_call, "add")
    __mul__ = __rmul__ = partialmethod(_call, "mul")
    __sub__ = partialmethod(_call, "sub")
    __truediv__ = partialmethod(_call, "div")
    __neg__ = partialmethod(_call, "neg")
    __iadd__ = partialmethod(_call, "add_")
    __isub__ = partialmethod(_call, "sub_")
    __imul__ = partialmethod(_call, "mul_")
    __itruediv__ = partialmethod(_call, "div_")

    def __rsub__(self, other: float) -> Tensors:
        return self.neg().add_(other)

    def __rtruediv__(self, other: float) -> Tensors:
        return self.reciprocal().mul_(other)


class MultiTensorKernel(Kernel):
    splits_tensors = True

    def __init__(
        self, algorithm: Algorithm, pieces: Sequence[SlotWithState], layout: StorageFormat
    ) -> None:
        super().__init__(algorithm, pieces, layout)
        self._buckets = list(self._fill_buckets())

    def _fill_buckets(self) -> Iterator[tuple[list[int], list[tuple[Tensor, ...]]]]:
        """Each bucket's piece numbers, and its tensors in the columns of SlotWithState.tensors."""
        limit = CPU_BUCKET_SIZE if self.layout.device.type == "cpu" else BUCKET_SIZE
        rows: list[int] = []
        parts: list[Sequence[Tensor]] = []
        size = 0
        for row, piece in enumerate(self.pieces):
            tensors = [tensor.detach() for tensor in piece.tensors()]
            for part in _split(tensors, limit) if self.splits_tensors else [tensors]:
                if parts and size + part[0].numel() > limit:
                    yield rows, list(zip(*parts, strict=True))
                    rows, parts, size = [], [], 0
                rows.append(row)
                parts.append(part)
                size += part[0].numel()
        yield rows, list(zip(*parts, strict=True))

    def apply(self, step: Step, factors: np.ndarray) -> None:
        keys = self.algorithm.kernel_keys()
        for rows, (grads, weights, *rest) in self._buckets:
            of_grad, of_weight = factors[rows].T.tolist()
            widened = [grad.to(self.layout.weight_type) for grad in grads]
            scratch = torch._foreach_mul(widened, of_grad)
            if any(of_weight):
                torch._foreach_add_(scratch, torch._foreach_mul(weights, of_weight))
            self.update(step, weights, scratch, dict(zip(keys, rest, strict=False)))
            if self.layout.copy_type:
                torch._foreach_copy_(rest[-1], weights)

    def update(self, step: Step, weights: Column, grads: Column, state: dict[str, Column]) -> None:
        many: Any = Tensors
        self.algorithm.kernel_update(
            many(weights),
            many(grads),
            {key: many(tensors) for key, tensors in state.items()},
            SimpleNamespace(**self.algorithm.kernel_coefficients(step)),
        )


class TensorByTensorKernel(MultiTensorKernel):
    """For a formula that needs real tensors."""

    splits_tensors = False

    def update(self, step: Step, weights: Column, grads: Column, state: dict[str, Column]) -> None:
        coefficients = SimpleNamespace(**self.algorithm.kernel_coefficients(step))
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            own_state = {key: tensors[index] for key, tensors in state.items()}
            self.algorithm.kernel_update(weight, grad, own_state, coefficients)


def _split(tensors: list[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    size = tensors[0].numel()
    if size <= limit:
        return iter([tensors])
    rows = max(1, limit * len(tensors[0]) // size)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)
