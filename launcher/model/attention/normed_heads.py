"""Each query's and key's RMSNorm and rope in a compiled layer, straight from the QKV output.

Autograd would go back through the queries and the keys apart, copy both, and then join their
gradients. With all heads in one formula, the compiler writes one kernel for that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _inverse_length(heads: Tensor, epsilon: float) -> Tensor:
    return (heads.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _turned(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope on whole heads. It has no `cat`, whose parts the compiler would write out in fp32."""
    halves = heads.unflatten(-1, (2, -1))
    cos, sin = (table[..., None, None, :] for table in (cos, sin))
    signs = torch.arange(2, device=heads.device)[:, None] * 2 - 1
    return (halves * cos + halves.flip(-2) * signs * sin).flatten(-2)


def _by_group(of_queries: Tensor, of_key: Tensor) -> Tensor:
    """Both in their places among a group's heads, with zeros for its value."""
    queries = of_queries.shape[-2]
    return functional.pad(of_queries, (0, 0, 0, 2)) + functional.pad(of_key, (0, 0, queries, 1))


class NormedAndTurned(torch.autograd.Function):
    """`heads` is [position, row, group, head, value]: a group's queries, its key and its value."""

    @staticmethod
    def forward(
        context: Any,
        heads: Tensor,
        query_gain: Tensor,
        key_gain: Tensor,
        cos: Tensor,
        sin: Tensor,
        epsilon: float,
    ) -> tuple[Tensor, Tensor]:
        context.save_for_backward(heads, query_gain, key_gain, cos, sin)
        context.epsilon = epsilon

        def finished(part: Tensor, gain: Tensor) -> Tensor:
            turned = _turned(part * gain.float(), cos, sin) * _inverse_length(part, epsilon)
            return turned.to(heads.dtype).flatten(2, 3)

        return finished(heads[..., :-2, :], query_gain), finished(heads[..., -2:-1, :], key_gain)

    @staticmethod
    def backward(context: Any, of_query: Tensor, of_key: Tensor) -> tuple[Tensor | None, ...]:
        heads, query_gain, key_gain, cos, sin = context.saved_tensors
        groups, queries = heads.shape[2], heads.shape[3] - 2
        upstream = _by_group(of_query.unflatten(2, (groups, queries)), of_key[..., None, :])
        upstream = _turned(upstream, cos, -sin).to(heads.dtype)
        inverse_length = _inverse_length(heads, context.epsilon)
        normed = heads * inverse_length
        of_normed = upstream.float() * _by_group(query_gain.expand(queries, -1), key_gain[None])
        along = (of_normed * normed).mean(-1, keepdim=True)
        of_heads = ((of_normed - normed * along) * inverse_length).to(heads.dtype)
        of_gains = (upstream * normed).flatten(0, 2)
        return of_heads, of_gains[:, :-2].sum((0, 1)), of_gains[:, -2].sum(0), None, None, None
