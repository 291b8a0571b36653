"""A linear layer's three matmuls in FP8, against fp64 on the host with the same rounding."""

import math
from typing import Any

import torch
from torch import Tensor

from launcher.doctor.probes.layer_inputs import HIDDEN
from launcher.doctor.probes.layer_kernels import row_error
from launcher.engine.rank import Rank
from launcher.model import fp8
from launcher.schema import Config

# Half of what rounding the factors to FP8 changes, so that other rounding shows.
TOLERANCE = 2e-2


def rounded(values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    """In fp64, after a turn through `dtype` under the power of two that just fits them in."""
    scale = 2.0 ** math.ceil(math.log2(float(values.abs().max()) / torch.finfo(dtype).max))
    return (values.float() / scale).to(dtype).double() * scale


def errors(config: Config, rank: Rank, is_full_size: bool) -> list[dict[str, Any]]:
    torch.default_generator.manual_seed(config.train.seed)
    # The tokens are no multiple of 16, and the gradients are far below FP8's range.
    tokens, outputs = (4099, 6144) if is_full_size else (105, 1040)
    hidden, weight, upstream = (
        torch.randn(shape).mul_(size).bfloat16()
        for shape, size in (
            ((tokens, HIDDEN), 1.0),
            ((outputs, HIDDEN), 0.02),
            ((tokens, outputs), 1e-7),
        )
    )
    own_weight: Any = weight.to(rank.device)
    own_weight.main_grad = torch.zeros_like(own_weight, dtype=torch.float32)
    matmuls = fp8.Matmuls(own_weight)
    inputs = matmuls.input_factor(hidden.to(rank.device), None)
    gradients = matmuls.gradient_factor(upstream.to(rank.device))
    matmuls.add_weight_gradient(gradients, inputs)
    hidden, weight = rounded(hidden), rounded(weight)
    upstream = rounded(upstream, torch.float8_e5m2)
    results = {
        f"{tokens} x {HIDDEN} x {outputs}": (matmuls.output(inputs), hidden @ weight.t()),
        "its input's gradient": (matmuls.input_gradient(gradients), upstream @ weight),
        "its weight's": (own_weight.main_grad, upstream.t() @ hidden),
    }
    return [
        {"case": case, "precision": "fp8", "error": row_error(*pair), "limit": TOLERANCE}
        for case, pair in results.items()
    ]
