"""Runs a layer compiled and plain at a run's real shape, and leaves the run as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from launcher.model.compiling.layer import CompiledLayer
from launcher.model.experts.router import Router
from launcher.model.linear import fp8

# Largest error, as a share of each result's norm. A wrong formula or a lost gradient is near 1.
# The second is for a mixture, where rounding sends a few tokens to other experts.
TOLERANCES = {"fp32": (1e-3, 3e-2), "16 bits": (5e-2, 0.3), "fp8": (0.3, 0.4)}
# A CUDA graph is warmed up and recorded before it is replayed.
CALLS_TO_A_REPLAY = 3
SAMPLED_VALUES = 1 << 20
# Some true gradients are zero, so each may err by a share of this share of the largest.
FLOOR = 1e-2


def tolerance(precision: str, config: Any, has_experts: bool) -> float:
    kind = "fp32" if config.params_dtype == torch.float32 else "16 bits"
    return TOLERANCES["fp8" if precision == "fp8" else kind][has_experts]


def run(
    own: CompiledLayer,
    shape: tuple[int, int],
    options: dict[str, Any],
    records_cuda_graphs: bool,
    tolerance: float,
) -> None:
    """Raises if the compiled layer fails, or differs from the plain one on random inputs."""
    layer, generator = own.layer, torch.Generator().manual_seed(0)
    config, device = layer.config, next(layer.parameters()).device
    hidden, upstream = (
        torch.randn(*shape, config.hidden_size, generator=generator).to(device, config.params_dtype)
        for _ in range(2)
    )
    for router in _routers_of(layer):
        router.samples = options["packed_seq_params"].samples
    results = partial(_results_of, layer=layer, hidden=hidden, upstream=upstream)
    expected = results(lambda given: own.plain(given, options)[0])
    for _ in range(CALLS_TO_A_REPLAY if records_cuda_graphs else 1):
        if records_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        _compare(
            results(lambda given: own.compiled(given, options, records_cuda_graphs)),
            expected,
            tolerance,
        )


def _routers_of(layer: nn.Module) -> list[Router]:
    return [each for each in layer.modules() if isinstance(each, Router)]


@contextmanager
def _leaving_no_trace(layer: nn.Module, trained: list[Any], device: torch.device) -> Iterator[None]:
    """A trial comes before the layer's first backward, so gradients and tallies are still zero."""
    tracker, devices = tensor_parallel.get_cuda_rng_tracker(), [device] * (device.type != "cpu")
    streams = tracker.get_states()
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        tracker.set_states(streams)
        for parameter in trained:
            parameter.main_grad.zero_()
        for router in _routers_of(layer):
            if router.tally is not None and torch.is_grad_enabled():
                router.tally.clear()


def _sample(result: Tensor) -> Tensor:
    """Values from all over it. Whole copies of a layer's gradients might not fit."""
    step = (result.numel() // SAMPLED_VALUES) | 1
    return result.detach().flatten()[::step].to(torch.float32, copy=True)


def _results_of(
    run: Callable[[Tensor], Tensor], layer: nn.Module, hidden: Tensor, upstream: Tensor
) -> dict[str, Tensor]:
    """The output and, where gradients are enabled, all of those."""
    trained = {name: each for name, each in layer.named_parameters() if each.requires_grad}
    if not torch.is_grad_enabled():
        trained = {}
    hidden = hidden.clone().requires_grad_(torch.is_grad_enabled())
    # A weight's all-gather may be yet to come, so its FP8 form must not outlast the trial.
    with fp8.keeping_apart(), _leaving_no_trace(layer, list(trained.values()), hidden.device):
        output = run(hidden)
        results = {"the output": _sample(output)}
        if not torch.is_grad_enabled():
            return results
        # Not `backward`, under which Megatron would count these gradients as the step's.
        inputs = [hidden, *trained.values()]
        of_input, *returned = torch.autograd.grad(output, inputs, upstream, allow_unused=True)
        results["the input's gradient"] = _sample(of_input)
        for (name, parameter), gradient in zip(trained.items(), returned, strict=True):
            added = _sample(vars(parameter)["main_grad"])
            results[f"the gradient of {name}"] = added + (
                0 if gradient is None else _sample(gradient)
            )
    return results


def _compare(found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    norms = {name: float(each.norm()) for name, each in expected.items()}
    floor = FLOOR * max((norm for name, norm in norms.items() if " of " in name), default=0)
    for name, norm in norms.items():
        scale = max(norm, floor) if " of " in name else norm
        error = float((found[name] - expected[name]).norm())
        if not error <= tolerance * scale:
            share = error / (scale or 1)
            raise ArithmeticError(f"{name} differs from plain torch's by {share:.2g} of its norm")
