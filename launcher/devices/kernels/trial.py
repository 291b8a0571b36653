"""Tries a kernel on a small input, forward and backward, before a run relies on it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.fallback import without_fallbacks

# Largest error, as a share of the largest value. A wrong formula is far beyond these.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
WRITE_TO_FIRST_ARGUMENT = ("add_matmul", "add_grouped_matmul", "softmax_loss_", "softmax_gradient_")
ATTENTION_VARIANTS = ("window_attention", "capped_attention", "sink_attention")


def trial_arguments(operation: str, device: torch.device, dtype: torch.dtype) -> list[Any]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def differentiable(*shape: int) -> Tensor:
        return random(*shape).requires_grad_()

    def heads(rows: int) -> list[Tensor]:
        return [differentiable(48, rows, count, 64) for count in (4, 2, 2)]

    # So narrow that one key too many or too few shows.
    windowed = Scoring(0.125, window=5)
    angles = random(48, 2, 1, 32, dtype=torch.float32)
    # One group is empty, and none is of a round size.
    group_ends = torch.tensor([37, 37, 38, 160], dtype=torch.int32).to(device)
    arguments: dict[str, Callable[[], list[Any]]] = {
        "matmul": lambda: [random(160, 256), random(192, 256).t()],
        "add_matmul": lambda: [
            random(192, 256, dtype=torch.float32),
            random(160, 192).t(),
            random(160, 256),
        ],
        "grouped_matmul": lambda: [random(160, 128), random(4, 192, 128).mT, group_ends],
        "add_grouped_matmul": lambda: [
            random(4, 192, 128, dtype=torch.float32),
            random(160, 192),
            random(160, 128),
            group_ends,
        ],
        "sum_of_rows": lambda: [random(96, 64), torch.arange(96, device=device).view(4, 24).t()],
        "rms_norm": lambda: [differentiable(48, 2, 64), differentiable(64), 1e-5],
        "swiglu": lambda: [differentiable(48, 2, 128)],
        "geglu": lambda: [differentiable(48, 2, 128)],
        "clamped_swiglu": lambda: [differentiable(48, 2, 128), 1.0],
        "rotate": lambda: [differentiable(48, 2, 4, 64), angles.cos(), angles.sin()],
        "softmax_loss_": lambda: [
            random(48, 100),
            torch.arange(48, device=device),
            random(48, dtype=torch.float32),
        ],
        "softmax_statistics": lambda: [random(48, 100)],
        "softmax_gradient_": lambda: [random(48, 100), *random(2, 48, dtype=torch.float32)],
        "attention": lambda: [*heads(2), 0.125, 0.0],
        "packed_attention": lambda: [*heads(1), portable.Segments((7, 25, 16), device), 0.125, 0.0],
        # Several chunks, and decays that are slow enough for the state to outlive one.
        "gated_delta_rule": lambda: [
            *(differentiable(160, 1, count, 128) for count in (2, 2, 4)),
            (random(160, 1, 4, dtype=torch.float32).abs() / -32).requires_grad_(),
            random(160, 1, 4, dtype=torch.float32).sigmoid().requires_grad_(),
            portable.Segments((7, 137, 16), device).bounds,
        ],
        "window_attention": lambda: [*heads(2), None, windowed, None],
        "capped_attention": lambda: [*heads(2), None, replace(windowed, soft_cap=1.5), None],
        "sink_attention": lambda: [*heads(2), differentiable(4), windowed, None],
    }
    return arguments[operation]()


def _trial_cases(operation: str, device: torch.device, dtype: torch.dtype) -> Iterator[list[Any]]:
    """Attention meets each kind of call that training makes."""
    first, *rest = trial_arguments(operation, device, dtype)
    yield [first, *rest]
    # Context parallelism gives fewer queries than keys.
    if operation == "attention":
        yield [first[32:], *rest]
    elif operation in ATTENTION_VARIANTS:
        key, value, sinks, windowed, _ = rest
        one_row = [part[:, :1] for part in (first, key, value)]
        yield [first[32:], *rest]
        yield [*one_row, sinks, windowed, portable.Segments((3, 29, 16), device)]
        if operation != "window_attention":
            whole = replace(windowed, window=None)
            yield [first[32:], key, value, sinks, whole, None]
            yield [*one_row, sinks, whole, portable.Segments((3, 29, 16), device)]


def results_of(operation: str, kernel: Callable[..., Any], arguments: list[Any]) -> list[Tensor]:
    """All that a kernel produces: its output, what it overwrote, and its inputs' gradients."""
    with torch.enable_grad():
        output = kernel(*arguments)
    results = [] if output is None else [output.detach()]
    if operation in WRITE_TO_FIRST_ARGUMENT:
        return [*results, arguments[0]]
    if inputs := [part for part in arguments if isinstance(part, Tensor) and part.requires_grad]:
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results += torch.autograd.grad(output, inputs, upstream.to(output))
    return results


def try_kernel(
    operation: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype
) -> None:
    """Raises if the kernel fails, or differs from plain torch on the host.

    On the host, because a fault of the device's plain operators must not condemn a right kernel.
    """
    # Slices made without gradients would have none to compare.
    with torch.enable_grad():
        cases = [
            list(_trial_cases(operation, each, dtype)) for each in (device, torch.device("cpu"))
        ]
    for on_device, on_host in zip(*cases, strict=True):
        with without_fallbacks():
            found = results_of(operation, kernel, on_device)
        expected = results_of(operation, getattr(portable, operation), list(map(_in_fp32, on_host)))
        for ours, theirs in zip(found, expected, strict=True):
            error = float((ours.cpu().float() - theirs).abs().max() / theirs.abs().max())
            if ours.shape != theirs.shape or not error <= TOLERANCES[dtype]:
                raise ArithmeticError(f"it differs from torch by {error:.2g} of the largest value")


def _in_fp32(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().float().requires_grad_(argument.requires_grad)
    return argument
