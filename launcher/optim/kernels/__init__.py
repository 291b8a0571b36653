"""Picks the fastest kernel that works, and says once why a faster one is not used."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from launcher.devices.choosing import Outcome, attempt, first_that_work
from launcher.devices.extensions import UnavailableError
from launcher.devices.hardware import look_for
from launcher.errors import first_line
from launcher.optim.adamw import AdamW
from launcher.optim.algorithm import Algorithm, Direction, Step, load_algorithm
from launcher.optim.kernels.base import Kernel, Slot, SlotWithState, StorageFormat, format_of
from launcher.optim.kernels.multi_tensor import MultiTensorKernel, TensorByTensorKernel
from launcher.optim.kernels.trace import trace
from launcher.options.optimizer import parse_optimizer

logger = logging.getLogger(__name__)


class UpdateCandidate(NamedTuple):
    """A fused kernel for the optimizer's update."""

    name: str
    device_type: str
    # Text, because importing it may fail.
    kernel: str
    # The one built-in optimizer that it runs. None: any formula.
    optimizer: str | None = None

    @property
    def operation(self) -> str:
        return "update"

    def suits(self, algorithm: Algorithm, device: torch.device) -> bool:
        is_its_optimizer = self.optimizer == algorithm.options.name and type(algorithm) is AdamW
        return self.device_type == device.type and (self.optimizer is None or is_its_optimizer)

    def load(self) -> type[Kernel]:
        try:
            return pkgutil.resolve_name(f"{__name__}.{self.kernel}")
        except ModuleNotFoundError as error:
            raise UnavailableError(f"{error.name} is not installed") from error


# In order of preference. A vendor's AdamW needs two more passes, to scale the gradient and to
# refresh the model's copy. Timing them here would let a resumed run pick another, with other bits.
CANDIDATES = (
    UpdateCandidate("compiled CPU update", "cpu", "cpu:CpuKernel"),
    UpdateCandidate("Triton update", "cuda", "cuda:TritonKernel"),
    UpdateCandidate("Transformer Engine AdamW", "cuda", "vendor:TransformerEngineKernel", "adamw"),
    UpdateCandidate("Apex AdamW", "cuda", "vendor:ApexKernel", "adamw"),
    UpdateCandidate("MindSpeed EMA AdamW", "npu", "vendor:MindSpeedKernel", "fused_ema_adamw"),
)

# Numba takes a second to compile, which an update of fewer elements would not repay.
FEWEST_COMPILED_ON_CPU = 1 << 20

_chosen: dict[tuple[object, ...], type[Kernel]] = {}
_compiles_small_updates = False


def compile_small_updates() -> None:
    """For `doctor`, whose small models must prove the kernel that large ones get."""
    global _compiles_small_updates
    _compiles_small_updates = True


def build_kernels(algorithm: Algorithm, pieces: Sequence[SlotWithState]) -> list[Kernel]:
    """A kernel for each layout among the pieces."""
    by_layout: dict[StorageFormat, list[SlotWithState]] = defaultdict(list)
    for piece in pieces:
        if piece.slot.weight.numel():
            by_layout[format_of(piece)].append(piece)
    kernels = []
    for layout, alike in by_layout.items():
        whole = type(algorithm.whole) if isinstance(algorithm, Direction) else None
        size = sum(piece.slot.weight.numel() for piece in alike)
        is_small = size < FEWEST_COMPILED_ON_CPU and not _compiles_small_updates
        formula = type(algorithm), whole, algorithm.options.name, algorithm.kernel_keys()
        key = formula, layout, is_small
        if key not in _chosen:
            _chosen[key] = choose_kernel(algorithm, layout, is_small)
        kernels.append(_chosen[key](algorithm, alike, layout))
    return kernels


def choose_kernel(
    algorithm: Algorithm, layout: StorageFormat, is_small: bool = False
) -> type[Kernel]:
    name = algorithm.options.name
    try:
        trace(algorithm)
    except Exception as error:  # A plugin's formula may use any of torch.
        logger.warning("%s runs tensor by tensor: %s.", name, first_line(error))
        return TensorByTensorKernel
    if is_small and layout.device.type == "cpu":
        return MultiTensorKernel
    candidates = [each for each in CANDIDATES if each.suits(algorithm, layout.device)]
    chosen, outcomes = first_that_work(candidates, partial(_load_and_try, algorithm, layout))
    if chosen:
        return chosen["update"]
    reasons = "; ".join(f"{outcome.name}: {outcome.why}" for outcome in outcomes)
    reasons = reasons or f"it has no fused kernel on {layout.device.type}"
    if not isinstance(algorithm, Direction):  # its other half says the same
        logger.warning("%s runs on torch's multi-tensor operations (%s).", name, reasons)
    return MultiTensorKernel


def _load_and_try(
    algorithm: Algorithm, layout: StorageFormat, candidate: UpdateCandidate
) -> type[Kernel]:
    """The candidate's kernel, once one small update with it has equalled torch's."""
    if not layout.flat:
        raise UnavailableError("a tensor is not contiguous")
    if torch.float64 in (layout.weight_type, layout.grad_type, layout.copy_type):
        raise UnavailableError("it takes no fp64")
    kernel = candidate.load()
    expected = _trial(TensorByTensorKernel, algorithm, layout)
    for theirs, ours in zip(_trial(kernel, algorithm, layout), expected, strict=True):
        tolerance = max(1e-4, torch.finfo(ours.dtype).eps)
        if not torch.allclose(theirs, ours, rtol=tolerance, atol=1e-5, equal_nan=True):
            raise ArithmeticError("its update differs from torch's")
    return kernel


@torch.no_grad()
def _trial(kernel: type[Kernel], algorithm: Algorithm, layout: StorageFormat) -> list[torch.Tensor]:
    # Long enough for a whole block and a ragged end.
    weight = torch.linspace(0.5, 1.5, 1061, dtype=torch.float32, device=layout.device)
    copy = weight.to(layout.copy_type, copy=True) if layout.copy_type else None
    slot = Slot("trial", weight, (weight * 7).sin().to(layout.grad_type), copy, 1, True)
    keys = algorithm.kernel_keys()
    piece = SlotWithState(slot, {key: weight / (index + 2) for index, key in enumerate(keys)})
    kernel(algorithm, [piece], layout).apply(Step(0.1, 0.1, 3), np.array([[0.5, 0.01]]))
    return piece.tensors()


def update_outcomes(device_type: str | None = None) -> list[Outcome]:
    """The outcome of each fused update kernel's own trial: all, or those for one kind of device."""
    return [_outcome(each) for each in CANDIDATES if device_type in (None, each.device_type)]


def _outcome(candidate: UpdateCandidate) -> Outcome:
    if candidate.device_type != "cpu" and not look_for(candidate.device_type).devices:
        return Outcome(candidate.name, False, f"there is no {candidate.device_type} device")
    options = parse_optimizer({"name": candidate.optimizer or "fused_ema_adamw"})
    device = torch.device(candidate.device_type)
    layout = StorageFormat(device, torch.float32, None, torch.float32, flat=True)
    _, outcome = attempt(candidate, partial(_load_and_try, load_algorithm(options, 1), layout))
    return outcome._replace(why="a trial update equals torch's") if outcome.active else outcome
