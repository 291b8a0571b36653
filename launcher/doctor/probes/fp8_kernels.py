"""The layers' matmuls in FP8, against fp64 on the host with the same rounding."""

from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.fp8_values import Scaled
from launcher.doctor.probes.layer_inputs import HIDDEN
from launcher.doctor.probes.layer_kernels import row_error
from launcher.engine.rank import Rank
from launcher.model.experts.fp8 import Fp8GroupedMatmul
from launcher.model.linear import fp8
from launcher.model.linear.weight_gradient import WeightUse
from launcher.schema import Config

# Half of what rounding the factors to FP8 changes, so that other rounding shows.
TOLERANCE = 2e-2

# By their descriptions: what the device computed, and what it should have.
Results = dict[str, tuple[Tensor, Tensor]]


def rounded(
    values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, dim: int | None = None
) -> Tensor:
    """In fp64, after a turn through `dtype` under the power of two that just fits them in."""
    largest = values.abs().amax(() if dim is None else dim, keepdim=True).double()
    scale = 2 ** (largest / torch.finfo(dtype).max).log2().ceil()
    return (values / scale).to(dtype).double() * scale


def errors(config: Config, rank: Rank, is_full_size: bool) -> list[dict[str, Any]]:
    torch.default_generator.manual_seed(config.train.seed)
    # No count of tokens is a multiple of 16.
    if is_full_size:
        results = linear_results(rank.device, 4099, HIDDEN, 6144)
        results |= expert_results(rank.device, [1500, 0, 1, 907, 33, 1651], HIDDEN, 1536)
    else:
        results = linear_results(rank.device, 105, HIDDEN, 1040)
        results |= expert_results(rank.device, [50, 0, 1, 37], HIDDEN, 96)
    return [
        {"case": case, "precision": "fp8", "error": row_error(*pair), "limit": TOLERANCE}
        for case, pair in results.items()
    ]


def _factors(tokens: int, *weight_shape: int) -> list[Tensor]:
    """An input, a weight, and an output's gradient that is far below FP8's range."""
    outputs, inputs = weight_shape[-2:]
    sizes = ((tokens, inputs), 1.0), (weight_shape, 0.02), ((tokens, outputs), 1e-7)
    return [torch.randn(shape).mul_(size).bfloat16() for shape, size in sizes]


def _as_parameter(weight: Tensor, device: torch.device) -> Any:
    parameter: Any = torch.nn.Parameter(weight.to(device))
    parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    return parameter


def linear_results(device: torch.device, tokens: int, inputs: int, outputs: int) -> Results:
    hidden, weight, upstream = _factors(tokens, outputs, inputs)
    matmuls, own = fp8.Matmuls, _as_parameter(weight, device)
    own_hidden = Scaled(*matmuls.input_factor(hidden.to(device), None))
    own_upstream = Scaled(*matmuls.gradient_factor(upstream.to(device)))
    matmuls.add_weight_gradient(own.main_grad, own_upstream, own_hidden)
    transposed = fp8.transposed_weight(own)
    hidden, weight = rounded(hidden), rounded(weight)
    upstream = rounded(upstream, torch.float8_e5m2)
    return {
        f"{tokens} x {inputs} x {outputs}": (matmuls.output(own_hidden, own), hidden @ weight.t()),
        "its input's gradient": (
            matmuls.input_gradient(own_upstream, transposed),
            upstream @ weight,
        ),
        "its weight's": (own.main_grad, upstream.t() @ hidden),
    }


def expert_results(device: torch.device, counts: list[int], inputs: int, outputs: int) -> Results:
    rows, stack, upstream = _factors(sum(counts), len(counts), outputs, inputs)
    own_rows, own_stack = rows.to(device, copy=True).requires_grad_(), _as_parameter(stack, device)
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(device)
    with torch.enable_grad():
        output = WeightUse(own_stack).apply(Fp8GroupedMatmul, own_rows, ends)
    torch.autograd.backward(output, upstream.to(device))
    of_experts = (rounded(rows), rounded(upstream, dim=1), rounded(upstream, dim=0))
    expected = [
        (hidden @ weight.t(), by_rows @ weight, by_columns.t() @ hidden)
        for weight, hidden, by_rows, by_columns in zip(
            rounded(stack), *(each.split(counts) for each in of_experts), strict=True
        )
    ]
    found = {
        f"{len(counts)} experts of {inputs} x {outputs}": output,
        "their inputs' gradient": own_rows.grad,
        "their weights'": own_stack.main_grad.flatten(0, 1),
    }
    return {
        case: (ours, torch.cat(parts))
        for (case, ours), parts in zip(found.items(), zip(*expected, strict=True), strict=True)
    }
