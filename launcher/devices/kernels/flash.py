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
WITH_SINKS = "flash attention with sinks"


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


def takes_rows(query: Tensor, value: Tensor, scoring: Scoring, segments: Segments | None) -> bool:
    """For single queries flash attention takes a path for decoding, with another layout."""
    longest = len(query) if segments is None else max(segments.lengths)
    return longest > 1 and takes(query, value, scoring.dropout)


def sequences_of(query: Tensor, key: Tensor, segments: Segments | None) -> Sequences:
    """In the tokens of `as_tokens`. Every row has the same segments."""
    lengths, rows = (len(query), len(key)), query.shape[1]
    if segments is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=query.device)
        return Sequences(starts * lengths[0], starts * lengths[1], *lengths)
    of_keys = segments.key_lengths or segments.lengths
    if rows > 1:
        segments = Segments(segments.lengths * rows, segments.device, of_keys * rows)
    return Sequences(segments.bounds, segments.key_bounds, max(segments.lengths), max(of_keys))


def as_tokens(*heads: Tensor) -> list[Tensor]:
    """[token, head, size], with the rows end to end and all of one size."""
    padded = portable.of_one_size(*heads)
    return [part.transpose(0, 1).flatten(0, 1).contiguous() for part in padded]


def as_rows(tokens: Tensor, rows: int, size: int) -> Tensor:
    return portable.first_values(tokens.unflatten(0, (rows, -1)).transpose(0, 1), size)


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
        lacks_cap = scoring.soft_cap and not has_soft_cap
        if lacks_cap or not takes_rows(query, value, scoring, segments):
            return portable.variant_attention(query, key, value, sinks, scoring, segments)
        sequences = sequences_of(query, key, segments)
        output = attend(*as_tokens(query, key, value), sinks, scoring, sequences)
        return as_rows(output, query.shape[1], value.shape[3])

    return variant_attention


def _options(scoring: Scoring) -> dict[str, Any]:
    before, after = _window(scoring)
    return {"scale": scoring.scale, "window_size_left": before, "window_size_right": after}


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    sequences: Sequences,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's sum as [head, token]."""
    output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, 0.0, scoring.window is None, False, **_options(scoring)
    )
    if sinks is None:
        return output, log_sum
    with_sinks = torch.logaddexp(log_sum, sinks.float()[:, None])
    return output.mul_((log_sum - with_sinks).exp_().t()[..., None]), with_sinks


def backward(upstream: Tensor, *arguments: Any) -> tuple[Any, ...]:
    """A sink only adds to the softmax's sum. Given that sum, flash's own backward is right."""
    *inputs, output, log_sum, sinks, scoring, sequences = arguments
    # Without dropout it reads no random state.
    settings = 0.0, scoring.window is None, output.new_empty(2, dtype=torch.uint64), output[:0]
    gradients = torch.ops.aten._flash_attention_backward(
        upstream.contiguous(), *inputs, output, log_sum, *sequences, *settings, **_options(scoring)
    )
    if sinks is None:
        return *gradients, None
    shares = (sinks.float()[:, None] - log_sum).exp_()
    return *gradients, -(shares * (upstream.float() * output).sum(-1).t()).sum(1).to(sinks.dtype)


class _TorchFlash(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        output, log_sum = forward(*arguments)
        context.save_for_backward(*arguments[:3], output, log_sum, arguments[3])
        context.settings = arguments[4:]
        return output

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(upstream, *context.saved_tensors, *context.settings), None, None


def on_packed_rows() -> Kernel:
    """Unlike torch's `varlen_attn` in 2.11, it needs no copy of the keys for each head."""
    attend = with_windows_and_sinks()

    def packed_attention(
        query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
    ) -> Tensor:
        if not takes_rows(query, value, scoring := Scoring(scale, dropout), segments):
            return portable.packed_attention(query, key, value, segments, scale, dropout)
        return attend(query, key, value, None, scoring, segments)

    return packed_attention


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
