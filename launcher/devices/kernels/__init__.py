"""Picks the kernels that the one layer spec runs on this device."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels import portable
from launcher.devices.kernels.trial import try_kernel
from launcher.engine.imports import broken_extensions
from launcher.errors import first_line

log = logging.getLogger(__name__)


class UnavailableError(Exception):
    """A kernel does not apply here: its package is absent, or the hardware or dtype is wrong."""


class Candidate(NamedTuple):
    # The field of Kernels that it fills. The first candidate that works wins.
    operation: str
    name: str
    load: Callable[[torch.dtype], Callable[..., Any]]


class Outcome(NamedTuple):
    name: str
    active: bool
    why: str


@dataclass(frozen=True)
class Kernels:
    matmul: Callable[..., Tensor] = portable.matmul
    add_matmul: Callable[..., None] = portable.add_matmul
    rms_norm: Callable[..., Tensor] = portable.rms_norm
    swiglu: Callable[..., Tensor] = portable.swiglu
    rotate: Callable[..., Tensor] = portable.rotate
    softmax_loss_: Callable[..., Tensor] = portable.softmax_loss_
    attention: Callable[..., Tensor] = portable.attention
    packed_attention: Callable[..., Tensor] = portable.packed_attention
    outcomes: tuple[Outcome, ...] = ()


def optional_module(name: str) -> Any:
    """Raises UnavailableError if it is absent, and ImportError if it is there and is broken."""
    package = name.partition(".")[0]
    if package in broken_extensions:
        raise UnavailableError(f"{package} fails to import: {broken_extensions[package]}")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in (name, package) and not name.startswith(f"{error.name}."):
            raise
        raise UnavailableError(f"{package} is not installed") from error


def choose(
    candidates: Sequence[Candidate], device: torch.device, dtype: torch.dtype, with_trial: bool
) -> Kernels:
    chosen: dict[str, Any] = {}
    outcomes = []
    for operation, name, load in candidates:
        why = "a kernel before it does this" if operation in chosen else ""
        try:
            if not why:
                kernel = load(dtype)
                if with_trial:
                    try_kernel(operation, kernel, device, dtype)
                chosen[operation] = kernel
        except UnavailableError as error:
            why = str(error)
        except Exception as error:
            what = "fails to import" if isinstance(error, ImportError) else "failed its trial"
            why = f"it {what}: {first_line(error):.200}"
            log.warning("Not using %s: %s", name, why)
        outcomes.append(Outcome(name, not why, why))
    return Kernels(**chosen, outcomes=tuple(outcomes))


@cache
def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels:
    candidates = import_module(f"{__name__}.{device.type}").CANDIDATES
    # The test suite covers the CPU's kernels. The others meet drivers that it has never seen.
    return choose(candidates, device, dtype, with_trial=device.type != "cpu")
