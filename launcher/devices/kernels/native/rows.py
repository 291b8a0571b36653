"""The norm, the gated activations, rope and the loss, each in one pass that rounds once."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import portable
from launcher.devices.kernels.first_order import higher_orders_by_formula
from launcher.devices.kernels.native.library import call, require, require_one_precision
from launcher.devices.kernels.rotation import Rotation

# The linear and cubic coefficients inside the gate's sigmoid.
SILU = 1.0, 0.0
TANH_GELU = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
# Threads sum the gradient of a norm's weight in this many parts.
NORM_PARTS = 32


def _call_on_rows(name: str, *arguments: Any, like: Tensor) -> None:
    rows, width = math.prod(like.shape[:-1]), like.shape[-1]
    call(name, *arguments, rows, width, dtype=like.dtype, values=like.numel())


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        require_one_precision(hidden, weight)
        require(weight.shape == hidden.shape[-1:], hidden, weight)
        output = hidden.new_empty(hidden.shape)
        inverses = torch.empty(hidden.shape[:-1], dtype=torch.float32)
        arguments = hidden.contiguous(), weight, float(epsilon), output, inverses
        _call_on_rows("rms_norm", *arguments, like=hidden)
        context.save_for_backward(hidden, weight, inverses)
        context.formula = lambda hidden, weight, _: portable.rms_norm(hidden, weight, epsilon)
        return output

    @staticmethod
    @higher_orders_by_formula
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, inverses = context.saved_tensors
        gradient, parts = (
            hidden.new_empty(hidden.shape),
            inverses.new_zeros(NORM_PARTS, len(weight)),
        )
        inputs = upstream.contiguous(), hidden.contiguous(), weight, inverses
        _call_on_rows("rms_norm_backward", *inputs, gradient, parts, NORM_PARTS, like=hidden)
        return gradient, parts.sum(0).to(weight.dtype), None


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_up: Tensor, coefficients: tuple[float, float]) -> Tensor:
        require_one_precision(gate_and_up)
        require(gate_and_up.shape[-1] % 2 == 0, gate_and_up)
        output = gate_and_up.new_empty(*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2)
        _call_on_rows("gated", gate_and_up, *coefficients, output, like=output)
        context.save_for_backward(gate_and_up)
        context.coefficients = coefficients
        context.formula = portable.swiglu if coefficients == SILU else portable.geglu
        return output

    @staticmethod
    @higher_orders_by_formula
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gate_and_up,) = context.saved_tensors
        gradient = torch.empty_like(gate_and_up)
        arguments = upstream.contiguous(), gate_and_up, *context.coefficients, gradient
        _call_on_rows("gated_backward", *arguments, like=upstream)
        return gradient, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    output, by_token = heads.new_empty(heads.shape), heads.flatten(0, 1)
    if by_token.stride(2) != 1:
        by_token = by_token.contiguous()
    call(
        "rotate",
        *(by_token, *by_token.stride()[:2], cos, sin, direction, output),
        *(*by_token.shape, cos.shape[-1]),
        dtype=heads.dtype,
        values=heads.numel(),
    )
    return output


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if hidden.dtype != weight.dtype:
        return portable.rms_norm(hidden.float(), weight.float(), epsilon).to(hidden.dtype)
    return _RmsNorm.apply(hidden, weight.contiguous(), epsilon)


def swiglu(gate_and_up: Tensor) -> Tensor:
    return _Gated.apply(gate_and_up.contiguous(), SILU)


def geglu(gate_and_up: Tensor) -> Tensor:
    return _Gated.apply(gate_and_up.contiguous(), TANH_GELU)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    has_tables_by_head = any(size > 1 for size in cos.shape[-2:-1])
    if heads.dim() != 4 or has_tables_by_head:
        return portable.rotate(heads, cos, sin)
    require_one_precision(heads)
    require(2 * cos.shape[-1] <= heads.shape[3], heads, cos)
    shape = (*heads.shape[:2], 1, cos.shape[-1])
    cos, sin = (part.float().expand(shape).contiguous() for part in (cos, sin))
    turn, turn_back = partial(_turned, direction=1.0), partial(_turned, direction=-1.0)
    return Rotation.apply(turn, turn_back, heads, cos, sin)


def softmax_loss_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    require_one_precision(logits)
    rows, vocabulary = logits.shape
    are_known = bool(((labels >= 0) & (labels < vocabulary)).all())
    require(logits.is_contiguous() and labels.shape == (rows,) and are_known, logits, labels)
    if weights is not None:
        weights = weights.float().expand(rows).contiguous()
    losses = torch.empty(rows, dtype=torch.float32)
    _call_on_rows("softmax_loss", logits, labels.long().contiguous(), weights, losses, like=logits)
    return losses
