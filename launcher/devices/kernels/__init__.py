"""Picks the kernels that the one layer spec runs on this device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.choosing import Outcome, first_that_work
from launcher.devices.kernels import portable
from launcher.devices.kernels.trial import try_kernel


class Candidate(NamedTuple):
    """A fast kernel for one of the layers' operations."""

    # The field of Kernels that it fills. The first candidate that works wins.
    operation: str
    name: str
    load: Callable[[torch.dtype], Callable[..., Any]]


@dataclass(frozen=True)
class Kernels:
    """The function that runs each of the layers' operations, and how they were chosen."""

    matmul: Callable[..., Tensor] = portable.matmul
    add_matmul: Callable[..., None] = portable.add_matmul
    grouped_matmul: Callable[..., Tensor] = portable.grouped_matmul
    add_grouped_matmul: Callable[..., None] = portable.add_grouped_matmul
    sum_of_rows: Callable[..., Tensor] = portable.sum_of_rows
    rms_norm: Callable[..., Tensor] = portable.rms_norm
    swiglu: Callable[..., Tensor] = portable.swiglu
    geglu: Callable[..., Tensor] = portable.geglu
    clamped_swiglu: Callable[..., Tensor] = portable.clamped_swiglu
    rotate: Callable[..., Tensor] = portable.rotate
    softmax_loss_: Callable[..., Tensor] = portable.softmax_loss_
    # The loss's two passes, where tensor ranks split the vocabulary.
    softmax_statistics: Callable[..., Tensor] = portable.softmax_statistics
    softmax_gradient_: Callable[..., None] = portable.softmax_gradient_
    attention: Callable[..., Tensor] = portable.attention
    packed_attention: Callable[..., Tensor] = portable.packed_attention
    window_attention: Callable[..., Tensor] = portable.window_attention
    # These two may have a window as well.
    capped_attention: Callable[..., Tensor] = portable.capped_attention
    sink_attention: Callable[..., Tensor] = portable.sink_attention
    gated_delta_rule: Callable[..., Tensor] = portable.gated_delta_rule
    outcomes: tuple[Outcome, ...] = ()


def choose(
    candidates: Sequence[Candidate], device: torch.device, dtype: torch.dtype, with_trial: bool
) -> Kernels:
    def load_and_try(candidate: Candidate) -> Callable[..., Any]:
        kernel = candidate.load(dtype)
        if with_trial:
            try_kernel(candidate.operation, kernel, device, dtype)
        return kernel

    chosen, outcomes = first_that_work(candidates, load_and_try)
    return Kernels(**chosen, outcomes=outcomes)


@cache
def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    candidates = import_module(f"{__name__}.{device.type}").CANDIDATES
    # The test suite covers the CPU's kernels. The others meet drivers that it has never seen.
    return choose(candidates, device, dtype, with_trial=device.type != "cpu")
