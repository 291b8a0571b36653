"""Windows, sinks and soft caps on flash attention: torch's own copy of it, and flash-attn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.extensions import optional_module
from launcher.devices.kernels import portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.portable import Segments

Kernel = Callable[..., Tensor]


class Sequences(NamedTuple):
    """Where sequences lie in [token, head, size], in the order that both kernels take it."""

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def takes(query: Tensor, value: Tensor, dropout: float) -> bool:
    """No trial can check dropout. Backward refuses sizes from 193 to 224 on some GPUs."""
    size = max(query.shape[-1], value.shape[-1])
    return not dropout and size % 8 == 0 and (size <= 192 or 224 < size <= 256)


def _window(scoring: Scoring) -> tuple[int, int]:
    """How many keys a query sees before itself, and after."""
    return (scoring.window - 1 if scoring.window else -1, 0)


def _on_tokens(attend: Kernel, has_soft_cap: bool) -> Kernel:
    """Adapts a kernel that takes sequences end to end, as [token, head, size]."""

    def variant_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        segments: Segments | None,
    ) -> Tensor:
        (length, rows), size = query.shape[:2], value.shape[-1]
        # For single queries flash attention takes a path for decoding, with another layout.
        longest = length if segments is None else max(segments.lengths)
        lacks_cap = scoring.soft_cap and not has_soft_cap
        if lacks_cap or longest == 1 or not takes(query, value, scoring.dropout):
            return portable.variant_attention(query, key, value, sinks, scoring, segments)
        if segments is None:
            starts = torch.arange(rows + 1, dtype=torch.int32, device=query.device)
            sequences = Sequences(starts * length, starts * len(key), length, len(key))
        else:
            sequences = Sequences(segments.bounds, segments.bounds, longest, longest)
        heads = portable.of_one_size(query, key, value)
        tokens = (part.transpose(0, 1).flatten(0, 1).contiguous() for part in heads)
        output = attend(*tokens, sinks, scoring, sequences)
        return portable.first_values(output.unflatten(0, (rows, length)).transpose(0, 1), size)

    return variant_attention


class _TorchFlash(torch.autograd.Function):
    """A sink only adds to the softmax's sum. Given that sum, flash's own backward is right."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        sequences: Sequences,
    ) -> Tensor:
        before, after = _window(scoring)
        context.settings = (*sequences, 0.0, scoring.window is None)
        context.options = {
            "scale": scoring.scale,
            "window_size_left": before,
            "window_size_right": after,
        }
        # The log of each softmax's sum is [head, token].
        output, log_sum, *context.random_state, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *context.settings, False, **context.options
        )
        if sinks is not None:
            with_sinks = torch.logaddexp(log_sum, sinks.float()[:, None])
            output.mul_((log_sum - with_sinks).exp_().t()[..., None])
            log_sum = with_sinks
        context.save_for_backward(query, key, value, output, log_sum, sinks)
        return output

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_sum, sinks = context.saved_tensors
        tensors = (upstream.contiguous(), *inputs, output, log_sum)
        gradients = torch.ops.aten._flash_attention_backward(
            *tensors, *context.settings, *context.random_state, **context.options
        )
        if sinks is None:
            return *gradients, None, None, None
        shares = (sinks.float()[:, None] - log_sum).exp_()
        of_sinks = -(shares * (upstream.float() * output).sum(-1).t()).sum(1)
        return *gradients, of_sinks.to(sinks.dtype), None, None


def with_windows_and_sinks() -> Kernel:
    return _on_tokens(_TorchFlash.apply, has_soft_cap=False)


def with_soft_caps() -> Kernel:
    flash_attn_varlen_func = optional_module("flash_attn").flash_attn_varlen_func

    def attend(
        query: Tensor, key: Tensor, value: Tensor, _: None, scoring: Scoring, sequences: Sequences
    ) -> Tensor:
        return flash_attn_varlen_func(
            query,
            key,
            value,
            *sequences,
            softmax_scale=scoring.scale,
            causal=True,
            window_size=_window(scoring),
            softcap=scoring.soft_cap,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    return _on_tokens(attend, has_soft_cap=True)
