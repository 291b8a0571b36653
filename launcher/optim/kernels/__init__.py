"""Picks the fastest kernel that works, and says once why a faster one is not used."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from launcher.devices.hardware import look_for
from launcher.errors import first_line
from launcher.optim.adamw import AdamW
from launcher.optim.algorithm import Algorithm, Step, load_algorithm
from launcher.optim.kernels.base import Kernel, Piece, PieceFormat, Slot, format_of
from launcher.optim.kernels.multi_tensor import MultiTensorKernel, TensorByTensorKernel
from launcher.optim.kernels.trace import trace
from launcher.options.optimizer import parse_optimizer

logger = logging.getLogger(__name__)


class UpdateCandidate(NamedTuple):
    title: str
    device_type: str
    # Text, because importing it may fail.
    kernel: str
    # The one built-in optimizer that it runs. None: any formula.
    optimizer: str | None = None

    def load(self) -> type[Kernel]:
        return pkgutil.resolve_name(f"{__name__}.{self.kernel}")


# In order of preference. A vendor's AdamW needs two more passes, to scale the gradient and to
# refresh the model's copy. Timing them here would let a resumed run pick another, with other bits.
CANDIDATES = (
    UpdateCandidate("compiled CPU update", "cpu", "cpu:CpuKernel"),
    UpdateCandidate("Triton update", "cuda", "cuda:TritonKernel"),
    UpdateCandidate("Transformer Engine AdamW", "cuda", "vendor:TransformerEngineKernel", "adamw"),
    UpdateCandidate("Apex AdamW", "cuda", "vendor:ApexKernel", "adamw"),
    UpdateCandidate("MindSpeed EMA AdamW", "npu", "vendor:MindSpeedKernel", "fused_ema_adamw"),
)

_chosen: dict[tuple[object, ...], type[Kernel]] = {}


def build_kernels(algorithm: Algorithm, pieces: Sequence[Piece]) -> list[Kernel]:
    """A kernel for each layout among the pieces."""
    by_layout: dict[PieceFormat, list[Piece]] = defaultdict(list)
    for piece in pieces:
        if piece.slot.weight.numel():
            by_layout[format_of(piece)].append(piece)
    kernels = []
    for layout, alike in by_layout.items():
        key = (type(algorithm), algorithm.options.name, layout)
        if key not in _chosen:
            _chosen[key] = choose_kernel(algorithm, layout)
        kernels.append(_chosen[key](algorithm, alike, layout))
    return kernels


def choose_kernel(algorithm: Algorithm, layout: PieceFormat) -> type[Kernel]:
    name = algorithm.options.name
    try:
        trace(algorithm)
    except Exception as error:  # A plugin's formula may use any of torch.
        logger.warning("%s runs tensor by tensor: %s.", name, first_line(error))
        return TensorByTensorKernel
    reasons: list[str] = []
    for candidate in CANDIDATES:
        suits = candidate.optimizer is None or (
            candidate.optimizer == name and type(algorithm) is AdamW
        )
        if suits and candidate.device_type == layout.device.type:
            reason = _why_not(candidate, algorithm, layout)
            if reason is None:
                if reasons:
                    logger.info(
                        "%s runs on the %s (%s).", name, candidate.title, "; ".join(reasons)
                    )
                return candidate.load()
            reasons.append(f"{candidate.title}: {reason}")
    reason = "; ".join(reasons) or f"it has no fused kernel on {layout.device.type}"
    logger.warning("%s runs on torch's multi-tensor operations (%s).", name, reason)
    return MultiTensorKernel


def _why_not(candidate: UpdateCandidate, algorithm: Algorithm, layout: PieceFormat) -> str | None:
    """Try one small update, and compare it with torch's. None: the kernel can be used."""
    if not layout.flat:
        return "a tensor is not contiguous"
    if torch.float64 in (layout.weight_type, layout.grad_type, layout.copy_type):
        return "it takes no fp64"
    try:
        expected = _trial(TensorByTensorKernel, algorithm, layout)
        found = _trial(candidate.load(), algorithm, layout)
    except Exception as error:  # Optional packages and compilers fail in every way.
        return first_line(error)
    for theirs, ours in zip(found, expected, strict=True):
        tolerance = max(1e-4, torch.finfo(ours.dtype).eps)
        if not torch.allclose(theirs, ours, rtol=tolerance, atol=1e-5, equal_nan=True):
            return "its trial update differs from torch's"
    return None


@torch.no_grad()
def _trial(kernel: type[Kernel], algorithm: Algorithm, layout: PieceFormat) -> list[torch.Tensor]:
    # Long enough for a whole block and a ragged end.
    weight = torch.linspace(0.5, 1.5, 1061, dtype=torch.float32, device=layout.device)
    copy = weight.to(layout.copy_type, copy=True) if layout.copy_type else None
    slot = Slot("trial", weight, (weight * 7).sin().to(layout.grad_type), copy, 1, True)
    keys = algorithm.options.state_keys()
    piece = Piece(slot, {key: weight / (index + 2) for index, key in enumerate(keys)})
    kernel(algorithm, [piece], layout).apply(Step(0.1, 0.1, 3), np.array([[0.5, 0.01]]))
    return piece.tensors()


def fast_paths() -> list[tuple[str, bool, str]]:
    """Each fused update kernel, whether it works on this machine, and why."""
    report = []
    for candidate in CANDIDATES:
        reason: str | None = f"there is no {candidate.device_type} device"
        if candidate.device_type == "cpu" or look_for(candidate.device_type).devices:
            options = parse_optimizer({"name": candidate.optimizer or "fused_ema_adamw"})
            device = torch.device(candidate.device_type)
            layout = PieceFormat(device, torch.float32, None, torch.float32, flat=True)
            reason = _why_not(candidate, load_algorithm(options, 1), layout)
        report.append((candidate.title, reason is None, reason or "a trial update equals torch's"))
    return report
