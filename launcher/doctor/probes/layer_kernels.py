"""The layers' kernels, forward and backward, against their formulas in fp64 on the host."""

import math
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import kernels_for
from launcher.devices.kernels.portable import Segments
from launcher.devices.kernels.trial import results_of
from launcher.devices.precision import DTYPES
from launcher.doctor.probes import formulas
from launcher.doctor.probes.layer_inputs import CASES, Fp32
from launcher.engine.rank import Rank
from launcher.schema import Config

TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
HOST = torch.device("cpu")


def errors(
    config: Config, rank: Rank, operation: str, precisions: list[str], is_full_size: bool
) -> list[dict[str, Any]]:
    torch.default_generator.manual_seed(config.train.seed)
    findings = []
    for case, arguments in CASES[operation](is_full_size):
        exact = [_placed(each, HOST, torch.float64) for each in arguments]
        expected = results_of(operation, getattr(formulas, operation), exact)
        for precision in precisions:
            dtype = DTYPES[precision]
            kernel = getattr(kernels_for(rank.device, dtype), operation)
            placed = [_placed(each, rank.device, dtype) for each in arguments]
            for ours, theirs in zip(results_of(operation, kernel, placed), expected, strict=True):
                # Losses are fp32 throughout, whatever the logits are.
                limit = TOLERANCES[ours.dtype if operation.startswith("softmax") else dtype]
                found = {"error": row_error(ours, theirs), "limit": limit}
                findings.append({"case": case, "precision": precision} | found)
    return findings


def row_error(found: Tensor, expected: Tensor) -> float:
    """The largest error, as a share of the largest value in its own row, or in the median row.

    Late positions of attention have small values, which one scale for the tensor would excuse.
    """
    if found.shape != expected.shape:
        return math.inf
    expected = expected.detach().float()
    scales = expected.abs().amax(-1)
    differences = (found.detach().cpu() - expected).abs_().amax(-1)
    return float((differences / scales.clamp(min=scales.median())).max())


def _placed(argument: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if isinstance(argument, Segments):
        return Segments(argument.lengths, device)
    if isinstance(argument, Fp32):
        argument, dtype = argument.values, torch.promote_types(dtype, torch.float32)
    if not isinstance(argument, Tensor):
        return argument
    if not argument.is_floating_point():
        return argument.to(device)
    copy = argument.detach().to(dtype, copy=True).to(device)
    return copy.requires_grad_(argument.requires_grad)
