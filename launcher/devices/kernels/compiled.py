"""Gated activations, rope, cross-entropy and the experts' gradients through torch.compile.

Training compiles other graphs than a trial does, so any call can fail. Each backward is therefore a
compiled function of its own, and not a graph that autograd would compile out of our reach.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import grouped, portable
from launcher.devices.kernels.fallback import with_fallback
from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.rotation import Rotation

# Of one function, over all its shapes and modes. One more is an error.
MOST_GRAPHS = 32


def compiled_whole(
    function: Callable[..., Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """As one graph, or an error: without `fullgraph`, torch runs plain code in silence.

    Only marked sizes may vary. A width that is not a constant costs a division for each element.
    """
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    # An all-to-all's sizes are read from a tensor.
    return torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, capture_scalar_outputs=True)(
        compiled
    )


def with_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` compiled, and as it is from the first time that the compiler fails."""
    compiled = compiled_whole(function)

    def for_any_length(*arguments: Any) -> Any:
        tokens = len(arguments[0])
        for each in arguments:
            if isinstance(each, Tensor) and each.dim() and len(each) == tokens:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        return compiled(*arguments)

    return with_fallback(f"compiled {function.__name__.strip('_')}", for_any_length, function)


def _swiglu_gradient(gate_and_up: Tensor, upstream: Tensor) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    sigmoid = gate.sigmoid()
    of_gate = upstream * up * sigmoid * (1 + gate * (1 - sigmoid))
    return torch.cat([of_gate, upstream * gate * sigmoid], dim=-1).to(gate_and_up.dtype)


def _geglu_gradient(gate_and_up: Tensor, upstream: Tensor) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    of_gate = torch.ops.aten.gelu_backward(upstream * up, gate, approximate="tanh")
    of_up = upstream * torch.nn.functional.gelu(gate, approximate="tanh")
    return torch.cat([of_gate, of_up], dim=-1).to(gate_and_up.dtype)


def _clamped_swiglu_gradient(gate_and_up: Tensor, upstream: Tensor, limit: float) -> Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    clamped = gate.clamp(max=limit)
    sigmoid = (portable.GATE_SLOPE * clamped).sigmoid()
    slope = sigmoid * (1 + portable.GATE_SLOPE * clamped * (1 - sigmoid))
    of_gate = upstream * (up.clamp(-limit, limit) + 1) * slope * (gate <= limit)
    of_up = upstream * clamped * sigmoid * (up.abs() <= limit)
    return torch.cat([of_gate, of_up], dim=-1).to(gate_and_up.dtype)


def _rotate_back(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return portable.rotate(heads, cos, -sin)


def _gated(
    function: Callable[..., Tensor], gradient: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    activate, differentiate = with_compiler(function), with_compiler(gradient)

    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, gate_and_up: Tensor, *settings: float) -> Tensor:
            context.save_for_backward(gate_and_up)
            context.settings = settings
            return activate(gate_and_up.detach(), *settings)

        @staticmethod
        @first_order
        def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            (gate_and_up,), settings = context.saved_tensors, context.settings
            return differentiate(gate_and_up.detach(), upstream, *settings), *[None] * len(settings)

    return Gated.apply


def swiglu() -> Callable[..., Tensor]:
    return _gated(portable.swiglu, _swiglu_gradient)


def geglu() -> Callable[..., Tensor]:
    return _gated(portable.geglu, _geglu_gradient)


def clamped_swiglu() -> Callable[..., Tensor]:
    return _gated(portable.clamped_swiglu, _clamped_swiglu_gradient)


def rotate() -> Callable[..., Tensor]:
    return partial(Rotation.apply, with_compiler(portable.rotate), with_compiler(_rotate_back))


def add_grouped_matmul() -> Callable[..., Any]:
    # Not `with_compiler`: with a size that may vary, the compiler loads the totals one by one.
    plain = grouped.add_unless_empty
    add = with_fallback("compiled sum of experts' gradients", compiled_whole(plain), plain)
    return partial(grouped.add_grouped_matmul, add=add)


def softmax_loss_() -> Callable[..., Tensor]:
    # A compiler fails before its kernel runs, so the logits are still whole for the fallback.
    return with_compiler(portable.softmax_loss_)


def softmax_statistics() -> Callable[..., Tensor]:
    return with_compiler(portable.softmax_statistics)


def softmax_gradient_() -> Callable[..., Any]:
    return with_compiler(portable.softmax_gradient_)
