"""Causal attention from matmuls, one block of queries at a time.

It expresses every variant, on any device. It keeps only its inputs: backward computes each block's
scores again. A block meets only the keys that it sees, so the cost is in proportion to a window.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels import dropout_mask

MOST_QUERIES, FEWEST_QUERIES = 128, 16
# A block should stay in a processor's cache, and should keep an accelerator busy.
SCORES_ON_CPU, SCORES_ON_ACCELERATORS = 1 << 19, 1 << 26

BatchedMatmul = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become weights."""

    scale: float
    dropout: float = 0.0
    # A query sees itself and the `window - 1` keys before it.
    window: int | None = None
    # A scaled score becomes soft_cap * tanh(score / soft_cap).
    soft_cap: float | None = None


class _Block(NamedTuple):
    """Tensors are [group, query and head of the group, ...], or [group, key, size]."""

    groups: slice
    positions: slice
    seen: slice
    # Scaled.
    queries: Tensor
    keys: Tensor
    values: Tensor
    # Before dropout. With sinks they sum to less than 1.
    weights: Tensor
    # What dropout multiplies the weights by.
    kept: Tensor | None
    # tanh(score / soft_cap).
    capped: Tensor | None


def _by_group(heads: Tensor, groups: int) -> Tensor:
    """[position, row, head, size] as [group of any row, position, head of the group, size]."""
    return heads.unflatten(2, (groups, -1)).flatten(1, 2).transpose(0, 1)


def _block_size(query: Tensor, key: Tensor, window: int | None) -> tuple[int, int]:
    """How many groups, and how many queries."""
    budget = SCORES_ON_CPU if query.device.type == "cpu" else SCORES_ON_ACCELERATORS
    seen = min(len(key), (window or len(key)) + MOST_QUERIES)
    scores_of_query = seen * query.shape[2] // key.shape[2]
    queries = min(max(budget // scores_of_query, FEWEST_QUERIES), MOST_QUERIES, len(query))
    return max(1, budget // (queries * scores_of_query)), queries


def _blocks(
    inputs: tuple[Tensor, ...], scoring: Scoring, matmul: BatchedMatmul, is_backward: bool
) -> Iterator[_Block]:
    query, key, value, sinks, seed = inputs
    (length, rows, heads, _), groups = query.shape, key.shape[2]
    dtype, earlier = torch.promote_types(query.dtype, torch.float32), len(key) - length
    most_groups, most_queries = _block_size(query, key, scoring.window)
    future = query.new_full((most_queries,) * 2, -torch.inf, dtype=dtype).triu_(1)
    past = future.t().contiguous()
    all_queries, all_keys, all_values = (_by_group(part, groups) for part in (query, key, value))
    if sinks is not None:
        sinks = sinks.to(dtype).view(groups, 1, -1, 1).repeat(rows, 1, 1, 1)
    if seed is not None:
        mask = dropout_mask.DropoutMask(seed, scoring.dropout, rows * heads, length, len(key))
    for some in _slices(rows * groups, most_groups):
        keys, values = (_dense(part[some, :, 0], dtype) for part in (all_keys, all_values))
        for positions in _slices(length, most_queries):
            count, end = positions.stop - positions.start, earlier + positions.stop
            oldest = end - count + 1 - (scoring.window or len(key))
            seen = slice(max(0, oldest), end)
            queries = _dense(all_queries[some, positions], dtype).flatten(1, 2)
            queries = queries * (scoring.scale / (scoring.soft_cap or 1))
            scores, capped = matmul(queries, keys[:, seen].mT), None
            if scoring.soft_cap:
                capped = scores.tanh_()
                scores = torch.mul(capped, scoring.soft_cap, out=None if is_backward else capped)
            by_query = scores.unflatten(1, (count, -1))
            by_query[..., -count:].add_(future[:count, None, :count])
            if (before_start := seen.start - oldest) < count - 1:
                by_query[..., : count - before_start].add_(past[:count, None, before_start:count])
            _softmax_(by_query, None if sinks is None else sinks[some])
            kept = None
            if seed is not None:
                own = slice(some.start * heads // groups, some.stop * heads // groups)
                kept = mask.block(own, positions, seen).unflatten(0, (len(scores), -1))
                kept = _dense(kept.transpose(1, 2), dtype).flatten(1, 2).div_(1 - scoring.dropout)
            yield _Block(
                some, positions, seen, queries, keys[:, seen], values[:, seen], scores, kept, capped
            )


def _slices(total: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _softmax_(scores: Tensor, sinks: Tensor | None) -> None:
    if sinks is None:
        torch.softmax(scores, -1, out=scores)
        return
    largest = scores.amax(-1, keepdim=True)
    torch.softmax(scores, -1, out=scores)
    # The largest weight is exp(largest - log_sum), which saves a second pass of exponentials.
    log_sum = largest - scores.amax(-1, keepdim=True).log_()
    scores.mul_((log_sum - sinks).sigmoid_())


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scoring: Scoring, matmul: BatchedMatmul, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        context.scoring, context.matmul = scoring, matmul
        query, key, value = inputs[:3]
        output = query.new_empty(*query.shape[:3], value.shape[3])
        by_group = _by_group(output, key.shape[2])
        for block in _blocks(inputs, scoring, matmul, is_backward=False):
            weights = block.weights if block.kept is None else block.weights.mul_(block.kept)
            place = by_group[block.groups, block.positions]
            place.copy_(matmul(weights, block.values).view(place.shape))
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, scoring, matmul = context.saved_tensors, context.scoring, context.matmul
        query, key, value, sinks, _ = inputs
        (rows, groups), dtype = key.shape[1:3], torch.promote_types(query.dtype, torch.float32)
        upstream, of_query = _by_group(upstream, groups), query.new_empty(query.shape)
        # Position last, so that only the narrow factor of their matmuls is transposed.
        of_key, of_value = (
            part.new_zeros(rows * groups, part.shape[3], len(key), dtype=dtype)
            for part in (key, value)
        )
        of_sinks = of_key.new_zeros(rows * groups, query.shape[2] // groups)
        for block in _blocks(inputs, scoring, matmul, is_backward=True):
            some, weights = block.groups, block.weights
            of_output = _dense(upstream[some, block.positions], dtype).flatten(1, 2)
            of_scores = matmul(of_output, block.values.mT)
            if block.kept is not None:
                of_scores.mul_(block.kept)
            torch.ops.aten._softmax_backward_data.out(
                of_scores, weights, 2, dtype, grad_input=of_scores
            )
            if sinks is not None:
                # Raising a sink and all its scores alike changes nothing.
                of_sinks[some].sub_(of_scores.sum(2).unflatten(1, (-1, of_sinks.shape[1])).sum(1))
            if block.capped is not None:
                torch.ops.aten.tanh_backward.grad_input(
                    of_scores, block.capped, grad_input=of_scores
                )
            if block.kept is not None:
                weights.mul_(block.kept)
            of_value[some, :, block.seen].add_(matmul(of_output.mT, weights))
            of_key[some, :, block.seen].add_(
                matmul(block.queries.mT, of_scores), alpha=scoring.soft_cap or 1
            )
            place = _by_group(of_query, groups)[some, block.positions]
            place.copy_(matmul(of_scores, block.keys).mul_(scoring.scale).view(place.shape))
        of_key, of_value = (
            part.permute(2, 0, 1).unflatten(1, (rows, groups)).to(key.dtype)
            for part in (of_key, of_value)
        )
        of_sinks = None if sinks is None else of_sinks.view(rows, -1).sum(0).to(sinks.dtype)
        return None, None, of_query, of_key, of_value, of_sinks, None


def blocked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    matmul: BatchedMatmul = torch.bmm,
) -> Tensor:
    """With fewer queries than keys, the queries are the last positions."""
    seed = dropout_mask.draw_seed(query.device) if scoring.dropout else None
    return _BlockedAttention.apply(scoring, matmul, query, key, value, sinks, seed)
