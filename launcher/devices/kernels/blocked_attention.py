"""Causal attention from matmuls, one block of queries at a time.

torch's own CPU kernel is tied to MKL. This one takes any matmul, and keeps no scores either.
"""

from collections.abc import Callable, Iterator
from itertools import product as every_pair
from typing import Any

import torch
from torch import Tensor

QUERIES_IN_BLOCK = 256

Matmul = Callable[[Tensor, Tensor], Tensor]


def _by_group(heads: Tensor, groups: int) -> Tensor:
    """[position, row, head, size] as [row, group, position, head of the group, size]."""
    return heads.unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4)


def _blocks(
    query: Tensor, key: Tensor, value: Tensor, scale: float, matmul: Matmul
) -> Iterator[tuple[tuple[int, int, slice], Tensor, Tensor, Tensor, Tensor]]:
    """Each block's place, scaled queries, the keys and values that it sees, and its weights."""
    (length, rows, heads, _), groups = query.shape, key.shape[2]
    future = torch.full((QUERIES_IN_BLOCK,) * 2, -torch.inf).triu_(1)
    future = future.repeat_interleave(heads // groups, dim=0)
    for row, group in every_pair(range(rows), range(groups)):
        keys, values = key[:, row, group].contiguous(), value[:, row, group].contiguous()
        for first in range(0, length, QUERIES_IN_BLOCK):
            count = min(QUERIES_IN_BLOCK, length - first)
            place, seen = (
                (row, group, slice(first, first + count)),
                len(key) - length + first + count,
            )
            queries = (_by_group(query, groups)[place] * scale).flatten(0, 1)
            scores = matmul(queries, keys[:seen].t())
            scores[:, -count:] += future[: len(queries), :count]
            yield place, queries, keys[:seen], values[:seen], torch.softmax(scores, 1, out=scores)


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, matmul: Matmul
    ) -> Tensor:
        context.save_for_backward(query, key, value)
        context.scale, context.matmul = scale, matmul
        output = query.new_empty(query.shape)
        for place, _, _, values, weights in _blocks(query, key, value, scale, matmul):
            block = _by_group(output, key.shape[2])[place]
            block.copy_(matmul(weights, values).view(block.shape))
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), scale, matmul = context.saved_tensors, context.scale, context.matmul
        groups, of_query = key.shape[2], query.new_empty(query.shape)
        # Position last, so that only the narrow factor of their matmuls is transposed.
        of_key, of_value = key.new_zeros(2, *key.shape[1:], len(key))
        for place, queries, keys, values, weights in _blocks(query, key, value, scale, matmul):
            of_output = _by_group(upstream, groups)[place].flatten(0, 1)
            of_scores = matmul(of_output, values.t())
            torch._softmax_backward_data(of_scores, weights, 1, weights.dtype, grad_input=of_scores)
            of_value[place[:2]][:, : len(keys)] += matmul(of_output.t(), weights)
            of_key[place[:2]][:, : len(keys)] += matmul(queries.t(), of_scores)
            block = _by_group(of_query, groups)[place]
            torch.mul(matmul(of_scores, keys).view(block.shape), scale, out=block)
        return of_query, of_key.permute(3, 0, 1, 2), of_value.permute(3, 0, 1, 2), None, None
