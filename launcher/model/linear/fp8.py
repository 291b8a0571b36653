"""A linear layer's three matmuls in FP8. Each scale comes from its tensor, so none is saved."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.devices.kernels import fp8
from launcher.devices.kernels.fp8_values import E4M3, E5M2, Scaled

# Where weights hold their quantised forms. Not a ContextVar, as backward runs in other threads.
_holders: list[tuple[Tensor, str]] | None = None


def mark(weight: Tensor) -> None:
    vars(weight)["multiplies_in_fp8"] = True


def is_used_by(weight: Any) -> bool:
    return getattr(weight, "multiplies_in_fp8", False)


@contextmanager
def keeping_weights(is_worth_it: bool = True) -> Iterator[None]:
    """Inside it a weight is quantised once, so no weight may change after its first use.

    The update writes past torch's version counters, so a stale copy could not be noticed.
    """
    global _holders
    before, _holders = _holders, [] if is_worth_it else None
    try:
        yield
    finally:
        for weight, name in _holders or ():
            delattr(weight, name)
        _holders = before


def keeping_apart() -> AbstractContextManager[None]:
    """Keeps weights if they are being kept, but only until it ends."""
    return keeping_weights(_holders is not None)


def _kept(weight: Tensor, name: str, make: Callable[[], Scaled]) -> Scaled:
    if (found := getattr(weight, name, None)) is None:
        found = make()
        if not torch.compiler.is_compiling() and _holders is not None:
            setattr(weight, name, found)
            _holders.append((weight, name))
    return found


def quantised_weight(weight: Tensor) -> Scaled:
    return _kept(weight, "in_fp8", lambda: fp8.quantised(weight))


def transposed_weight(weight: Tensor) -> Scaled:
    return _kept(weight, "transposed_in_fp8", lambda: fp8.transposed(quantised_weight(weight)))


def quantise_ahead(weights: Iterable[Tensor], has_backward: bool) -> None:
    """For a compiled layer, which can read what is kept but cannot keep it."""
    if _holders is not None:
        for weight in weights:
            (transposed_weight if has_backward else quantised_weight)(weight)


class Matmuls:
    """As `parallel._Matmuls`. Inputs and weights are E4M3. Gradients need the range of E5M2."""

    @staticmethod
    def input_factor(hidden: Tensor, gathering_group: Any) -> tuple[Tensor, Tensor]:
        rows, kernels = hidden.detach().flatten(0, -2), fp8.kernels_on(hidden.device)
        scale = kernels.scale_for(rows, E4M3, None)
        if gathering_group is not None:
            dist.all_reduce(scale, op=dist.ReduceOp.MAX, group=gathering_group)
        return kernels.cast(rows, scale, E4M3).view(hidden.shape), scale

    @staticmethod
    def gradient_factor(upstream: Tensor) -> tuple[Tensor, Tensor]:
        return fp8.quantised(upstream, E5M2)

    @staticmethod
    def output(hidden: Scaled, weight: Tensor) -> Tensor:
        return fp8.matmul(hidden, quantised_weight(weight), is_forward=True)

    @staticmethod
    def weight_factor(weight: Tensor) -> tuple[Tensor, Tensor]:
        return transposed_weight(weight)

    @staticmethod
    def input_gradient(upstream: Scaled, weight: Scaled) -> Tensor:
        return fp8.matmul(upstream, weight)

    @staticmethod
    def add_weight_gradient(total: Tensor, upstream: Scaled, hidden: Scaled) -> None:
        total.add_(fp8.matmul(fp8.transposed(upstream), fp8.transposed(hidden), torch.float32))
