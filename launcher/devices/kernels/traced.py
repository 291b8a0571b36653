"""The kernels of a layer that is being compiled.

The plain formulas are left for the compiler to fuse. What it cannot write well, or would compile
again for each batch, is an operator that it leaves closed, and that runs the device's own kernel.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.kernels import Kernels, flash, kernels_for
from launcher.devices.kernels.blocked_attention import Scoring, blocked_gradients, blocked_output
from launcher.devices.kernels.portable import Segments

_library = torch.library.Library("launcher", "FRAGMENT")


def closed_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`run`, which a compiled graph calls as it is. `shapes` gives empty results like its own.

    Not `custom_op`, which counts a write to one gradient as a change of all in the same buffer.
    """
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"launcher::{name}", shapes, lib=_library)
    operator = getattr(torch.ops.launcher, name).default
    return lambda *arguments: (operator if torch.compiler.is_compiling() else run)(*arguments)


def nothing(*arguments: Any) -> None:
    """The `shapes` of an operator that only writes to an argument."""


def _kernels(tensor: Tensor) -> Kernels:
    return kernels_for(tensor.device, tensor.dtype)


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    _kernels(left).add_matmul(total, left, right)


def _grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not len(rows):  # a rank's experts can be sent no tokens at all
        return rows.new_empty(0, matrices.shape[2])
    return _kernels(rows).grouped_matmul(rows, matrices, ends)


def _add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    if len(left):
        _kernels(left).add_grouped_matmul(totals, left, right, ends)


def _takes_flash(query: Tensor, value: Tensor, scoring: Scoring, segments: Segments | None) -> bool:
    outcomes = _kernels(query).outcomes
    is_in_use = any(each.name == flash.WITH_SINKS and each.active for each in outcomes)
    return is_in_use and not scoring.soft_cap and flash.takes_rows(query, value, scoring, segments)


def _settings(
    like: Tensor, bounds: Tensor | None, *of_scoring: Any
) -> tuple[Scoring, Segments | None]:
    scale, window, soft_cap = of_scoring
    if bounds is None:
        return Scoring(scale, 0.0, window, soft_cap), None
    lengths, of_keys = map(tuple, bounds.diff().tolist())
    return Scoring(scale, 0.0, window, soft_cap), _segments(lengths, of_keys, like.device)


@lru_cache(maxsize=64)
def _segments(lengths: tuple[int, ...], of_keys: tuple[int, ...], device: torch.device) -> Segments:
    """All layers share one, so that its bounds are sent to the device once."""
    return Segments(lengths, device, of_keys)


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *rest: Any) -> Any:
    scoring, segments = _settings(query, *rest)
    if _takes_flash(query, value, scoring, segments):
        settings = sinks, scoring, flash.sequences_of(query, key, segments)
        queries, keys, values = flash.as_tokens(query, key, value)
        output, log_sum = flash.forward(queries, keys, values, *settings)
        return flash.as_rows(output, query.shape[1], value.shape[3]).contiguous(), log_sum
    outputs = [
        blocked_output(*each, sinks, scoring) for each in _samples(segments, query, key, value)
    ]
    return torch.cat(outputs), _log_sum_for(query)


def _attend_backward(upstream: Tensor, output: Tensor, log_sum: Tensor, *rest: Any) -> list[Tensor]:
    (query, key, value, sinks), (scoring, segments) = rest[:4], _settings(upstream, *rest[4:])
    if _takes_flash(query, value, scoring, segments):
        sequences = flash.sequences_of(query, key, segments)
        tokens = flash.as_tokens(upstream, query, key, value, output)
        *of_tokens, of_sinks = flash.backward(*tokens, log_sum, sinks, scoring, sequences)
        of_heads = [
            flash.as_rows(gradient, *part.shape[1::2]).contiguous()
            for gradient, part in zip(of_tokens, (query, key, value), strict=True)
        ]
        return of_heads if sinks is None else [*of_heads, of_sinks]
    upstreams = [upstream] if segments is None else upstream.split(segments.lengths)
    by_sample = [
        blocked_gradients(own, *each, sinks, scoring)
        for own, each in zip(upstreams, _samples(segments, query, key, value), strict=True)
    ]
    *of_parts, of_sinks = zip(*by_sample, strict=True)
    of_heads = [torch.cat(each).contiguous() for each in of_parts]
    return of_heads if sinks is None else [*of_heads, torch.stack(of_sinks).sum(0)]


def _samples(segments: Segments | None, *heads: Tensor) -> list[tuple[Tensor, ...]]:
    return [heads] if segments is None else segments.split(*heads)


def _log_sum_for(query: Tensor) -> Tensor:
    """[head, token]. Only flash attention fills it."""
    return query.new_empty(query.shape[2], query.shape[0] * query.shape[1], dtype=torch.float32)


_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? bounds, float scale, "
    "int? window, float? soft_cap"
)
add_matmul = closed_operator(
    "add_matmul(Tensor(a!) total, Tensor left, Tensor right) -> ()", _add_matmul, nothing
)
grouped_matmul = closed_operator(
    "grouped_matmul(Tensor rows, Tensor matrices, Tensor ends) -> Tensor",
    _grouped_matmul,
    lambda rows, matrices, ends: rows.new_empty(rows.shape[0], matrices.shape[2]),
)
add_grouped_matmul = closed_operator(
    "add_grouped_matmul(Tensor(a!) totals, Tensor left, Tensor right, Tensor ends) -> ()",
    _add_grouped_matmul,
    nothing,
)
_attention_forward = closed_operator(
    f"attention({_ATTENTION}) -> (Tensor, Tensor)",
    _attend,
    lambda query, key, value, *rest: (
        query.new_empty(*query.shape[:3], value.shape[3]),
        _log_sum_for(query),
    ),
)
closed_operator(
    f"attention_backward(Tensor upstream, Tensor output, Tensor log_sum, {_ATTENTION}) -> Tensor[]",
    _attend_backward,
    lambda *given: [each.new_empty(each.shape) for each in given[3:7] if each is not None],
)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _attention_gradients(context: Any, upstream: Tensor, unused: Tensor) -> tuple[Any, ...]:
    gradients = torch.ops.launcher.attention_backward(
        upstream.contiguous(), *context.saved_tensors, *context.settings
    )
    return *gradients, *[None] * (8 - len(gradients))


torch.library.register_autograd(
    "launcher::attention", _attention_gradients, setup_context=_keep_for_backward, lib=_library
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    segments: Segments | None,
) -> Tensor:
    """Any variant without dropout. The samples' lengths are data to it, and not part of a graph."""
    is_plain = sinks is None and segments is None and not (scoring.window or scoring.soft_cap)
    size = query.shape[3]
    # In fp32 on CUDA, torch's own would hold all scores.
    is_fused = query.is_cpu or (query.itemsize == 2 and size % 8 == 0 and size <= 128)
    if is_plain and is_fused and size == value.shape[3]:
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        output = functional.scaled_dot_product_attention(
            query,
            key,
            value,
            is_causal=True,
            scale=scoring.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        return output.permute(2, 0, 1, 3)
    bounds = None if segments is None else segments.host_bounds
    heads = (part.contiguous() for part in (query, key, value))
    settings = scoring.scale, scoring.window, scoring.soft_cap
    return _attention_forward(*heads, sinks, bounds, *settings)[0]


def _sum_of_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Term by term. Over a short dimension, the compiler's `sum` would load single values."""
    first, *others = (rows[column].float() for column in places.unbind(1))
    return sum(others, first).to(rows.dtype)


KERNELS = Kernels(add_matmul=add_matmul, sum_of_rows=_sum_of_rows)
