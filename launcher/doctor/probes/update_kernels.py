"""An optimizer's update of a large tensor, against the same formula in fp64 on the host."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from launcher.devices.precision import DTYPES
from launcher.engine.rank import Rank
from launcher.optim.update import Slot, Updater
from launcher.options.optimizer import ParameterFacts, parse_optimizer
from launcher.schema import Config
from launcher.units import count_text

# All rows are alike, so the reference needs only one. Their length is a prime, so that a block
# at the wrong offset holds other values.
ROW_LENGTH = 4099
# Their squares add up without rounding, so a norm does not depend on the order of the sum.
VALUES = (-1 / 32, -1 / 64, 1 / 64, 1 / 32)
STEPS = 2
TOLERANCE = 1e-3
# In a bf16 run, whole matrices are transformed in bf16.
BF16_MATRIX_TOLERANCE = 5e-2
MATRIX = ParameterFacts("weight", (2, 2), "matrix")


def errors(
    config: Config, rank: Rank, name: str, precisions: list[str], is_full_size: bool
) -> list[dict[str, Any]]:
    rows = 2**15 if is_full_size else 5 * 2**10
    generator = torch.Generator().manual_seed(config.train.seed)
    picks = torch.randint(len(VALUES), (1 + STEPS, 1, ROW_LENGTH), generator=generator)
    weight, *gradients = torch.tensor(VALUES)[picks]
    expected, expected_norm = _updated(name, weight.double(), gradients, None)
    findings = []
    for precision in precisions:
        weights = weight.to(rank.device).repeat(rows, 1)
        copy = None if precision == "fp32" else torch.zeros_like(weights, dtype=DTYPES[precision])
        found, norm = _updated(name, weights, gradients, copy)
        # A weight is judged by how far it moved, which is little beside its size.
        parts = {
            key: _error(found[key], values, weight if key in ("weight", "ema_params") else 0)
            for key, values in expected.items()
        }
        parts["gradient norm"] = abs(norm / (expected_norm * math.sqrt(rows)) - 1)
        limits = dict.fromkeys(parts, TOLERANCE)
        if copy is not None:
            parts["16-bit copy"] = _error(copy, expected["weight"], 0)
            limits["16-bit copy"] = torch.finfo(copy.dtype).eps
        for part, error in parts.items():
            case = f"{count_text(weights.numel())} elements"
            case += "" if error <= limits[part] else f", {part}"
            finding = {"case": case, "precision": precision, "error": error, "limit": limits[part]}
            findings.append(finding)
        del found, weights, copy
    if parse_optimizer({"name": name}).rule_for(MATRIX).whole_matrices:
        shape = (4096, 2048) if is_full_size else (768, 384)
        findings += _matrix_errors(name, shape, precisions, rank.device, generator)
    return findings


def _matrix_errors(
    name: str,
    shape: tuple[int, int],
    precisions: list[str],
    device: torch.device,
    generator: torch.Generator,
) -> Iterator[dict[str, Any]]:
    """For an algorithm of whole matrices, whose rows cannot be all alike."""
    weight, *gradients = torch.randn(1 + STEPS, *shape, generator=generator) / 32

    def change(start: Tensor, copy: Tensor | None) -> Tensor:
        slot = Slot(MATRIX.name, start.clone(), torch.empty_like(start), copy, 2, counted=True)
        updater = Updater([slot], options := parse_optimizer({"name": name}), global_batch_size=8)
        for values in gradients:
            slot.grad.copy_(values)
            updater.step(options.auto_rates["new"])
        return (slot.weight - start).cpu()

    expected = change(weight.double(), None)
    for precision in precisions:
        dtype = DTYPES[precision]
        copy = None if dtype == torch.float32 else weight.to(device, dtype)
        error = (change(weight.to(device), copy) - expected).norm() / expected.norm()
        limit = BF16_MATRIX_TOLERANCE if dtype == torch.bfloat16 else TOLERANCE
        case = f"a whole matrix of {shape[0]} x {shape[1]}"
        yield {"case": case, "precision": precision, "error": float(error), "limit": limit}


def _updated(
    name: str, weight: Tensor, gradients: list[Tensor], copy: Tensor | None
) -> tuple[dict[str, Tensor], float]:
    """The weight and its state after a step for each gradient, and the last gradient's norm."""
    options, gradient = parse_optimizer({"name": name}), torch.empty_like(weight)
    slot = Slot("weight", weight, gradient, copy, full_ndim=2, counted=True)
    # Not as a matrix, so that its update is elementwise.
    facts = ParameterFacts(slot.name, (weight.numel(),), "other")
    updater = Updater([slot], options, global_batch_size=8, all_parameters=[facts])
    first_row = weight[:1].clone()
    for values in gradients:
        # The state carries over, but the weights start again from values with an exact norm.
        weight.copy_(first_row)
        gradient.copy_(values.to(weight.device))
        norm = updater.step(options.auto_rates["new"], grad_scale=0.5)
    return {"weight": weight, **updater.state["weight"]}, norm


def _error(found: Tensor, expected_row: Tensor, origin: Tensor | int) -> float:
    on_host = found.cpu()
    extremes = torch.stack([on_host.amin(0), on_host.amax(0)])
    return float((extremes - expected_row).abs().max() / (expected_row - origin).abs().max())
