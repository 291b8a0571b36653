"""Attention in one call, with any of a window, a soft cap, sinks and packed samples."""

import ctypes
import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.native.library import (
    call,
    functions,
    require,
    require_one_precision,
    threads_for,
)
from launcher.devices.kernels.portable import Segments


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Heads(ctypes.Structure):
    """As in attention.c."""

    _fields_ = (("data", ctypes.c_void_p), *_fields(ctypes.c_long, "position row head"))


class AttentionCall(ctypes.Structure):
    """As in attention.c."""

    _fields_ = (
        *_fields(Heads, "query key value output"),
        *_fields(ctypes.c_void_p, "log_sums sequences"),
        *_fields(ctypes.c_long, "sequence_count rows heads groups parts queries keys"),
        *_fields(ctypes.c_long, "size value_size"),
        # Its `Scoring`.
        ("window", ctypes.c_long),
        *_fields(ctypes.c_float, "scale soft_cap"),
        ("workspace", ctypes.c_void_p),
        ("bytes_for_a_thread", ctypes.c_long),
    )


class Gradients(ctypes.Structure):
    """As in attention.c."""

    _fields_ = (
        *_fields(Heads, "of_output of_query of_key of_value"),
        *_fields(ctypes.c_void_p, "key_terms value_terms means"),
    )


def _heads(tensor: Tensor) -> Heads:
    return Heads(tensor.data_ptr(), *tensor.stride()[:3])


def _dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _sequences(query: Tensor, key: Tensor, segments: Segments | None) -> list[tuple[int, ...]]:
    """attention.c's `Sequence`s. The longest come first, so that the threads end together."""
    spans = [(0, len(query), 0, len(key))]
    if segments is not None:
        require(len(query) == len(key) == sum(segments.lengths), query, key)
        samples = zip(segments.lengths, accumulate(segments.lengths), strict=True)
        spans = [(end - length, length) * 2 for length, end in sorted(samples, reverse=True)]
    return [(row, *span) for span in spans for row in range(query.shape[1])]


def _parts(heads: int, groups: int) -> int:
    """Into how many tasks a group's queries are cut. An odd total would leave a thread idle.

    The order of the sums follows from this, so it may not depend on the threads.
    """
    return heads // groups + heads % 2


def _run(
    name: str,
    heads: list[Tensor],
    log_sums: Tensor,
    scoring: Scoring,
    sequences: list[tuple[int, ...]],
    *arguments: Any,
) -> None:
    query, _, value, _ = heads
    (queries, rows, count, size), (keys, _, groups, value_size) = query.shape, value.shape
    sizes, work = (size, value_size), query.numel() * sequences[0][-1] // 32
    count_bytes = functions(query.dtype).attention_bytes_for_a_thread
    count_bytes.restype = ctypes.c_long
    bytes_for_a_thread = count_bytes(*map(ctypes.c_long, (sequences[0][-1], *sizes)))
    workspace = torch.empty(threads_for(work), bytes_for_a_thread, dtype=torch.uint8)
    table = torch.tensor(sequences)
    description = AttentionCall(
        *map(_heads, heads),
        *(log_sums.data_ptr(), table.data_ptr(), len(sequences)),
        *(rows, count, groups, _parts(count, groups), queries, keys, *sizes),
        *(scoring.window or keys, scoring.scale, scoring.soft_cap or 0.0),
        *(workspace.data_ptr(), bytes_for_a_thread),
    )
    call(name, ctypes.byref(description), *arguments, dtype=query.dtype, values=work)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        segments: Segments | None,
    ) -> Tensor:
        queries, rows, count, size = query.shape
        require_one_precision(query, key, value)
        fits = key.shape[:3] == value.shape[:3] and key.shape[1::2] == (rows, size)
        require(fits and queries <= len(key) and count % key.shape[2] == 0, query, key, value)
        output = query.new_empty(queries, rows, count, value.shape[3])
        log_sums = torch.empty(rows, count, queries, dtype=torch.float32)
        heads = [*map(_dense_heads, (query, key, value)), output]
        context.settings = scoring, _sequences(query, key, segments)
        wide_sinks = None if sinks is None else sinks.float().view(count).contiguous()
        _run("attention_forward", heads, log_sums, *context.settings, wide_sinks)
        # A user's layer may change the output in place. `data` does not share its version counter,
        # so autograd allows that, and the emptied alias does, so that backward can tell.
        context.save_for_backward(*heads[:3], output.data, log_sums, sinks, wide_sinks)
        context.output_alias = output.detach()
        context.output_alias.data = output.new_empty(0)
        return output

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *heads, log_sums, sinks, wide_sinks = context.saved_tensors
        query, key, value, output = heads
        if context.output_alias._version:
            heads[3] = torch.empty_like(output)
            _run("attention_forward", heads, log_sums, *context.settings, wide_sinks)
        upstream = _dense_heads(upstream)
        of_heads = [each.new_empty(each.shape) for each in (query, key, value)]
        parts = _parts(query.shape[2], key.shape[2])
        terms = [log_sums.new_empty(parts * each.numel()) for each in (key, value)]
        means = torch.empty_like(log_sums)
        gradients = Gradients(
            *map(_heads, (upstream, *of_heads)), *(each.data_ptr() for each in (*terms, means))
        )
        _run("attention_backward", heads, log_sums, *context.settings, ctypes.byref(gradients))
        of_sinks = None
        if sinks is not None:
            shares = (sinks.float()[:, None] - log_sums * math.log(2)).exp()
            of_sinks = -(shares * means).sum((0, 2)).to(sinks.dtype)
        return *of_heads, of_sinks, None, None


def variant_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    segments: Segments | None,
) -> Tensor:
    if scoring.dropout or scoring.scale <= 0 or not query.numel():
        return portable.variant_attention(query, key, value, sinks, scoring, segments)
    return _Attention.apply(query, key, value, sinks, scoring, segments)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    return variant_attention(query, key, value, None, Scoring(scale, dropout), None)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    return variant_attention(query, key, value, None, Scoring(scale, dropout), segments)
