"""The indexer of sparse attention: a few narrow heads that score every earlier key for a query."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from launcher.devices.kernels.blocked_attention import usual_method
from launcher.families.blocks.sparse_attention import INDEXER_NORM_EPSILON, SparseAttentionBlock
from launcher.model.attention import RowLayout
from launcher.model.attention.self_attention import rotated
from launcher.model.linear.parallel import replicated_parameter

# A block has at least this many queries, however long the row is.
FEWEST_QUERIES = 32


class Index(NamedTuple):
    """What scores one run of queries, in fp32. They are the last positions of the keys."""

    # [position, row, head, size], with each head's weight as one more value.
    queries: Tensor
    # [position, row, 1, size]
    keys: Tensor

    def blocks(self) -> Iterator[tuple[slice, "Index"]]:
        """Few enough queries at a time that all their heads' scores fit in memory."""
        count, rows, heads, _ = self.queries.shape
        most_scores = usual_method(self.keys.device).scores
        size = max(FEWEST_QUERIES, most_scores // (rows * heads * len(self.keys)))
        for number, queries in enumerate(self.queries.split(size)):
            own = slice(number * size, number * size + len(queries))
            yield own, Index(queries, self.keys[: len(self.keys) - count + own.stop])

    def scores(self) -> Tensor:
        """[query, row, key], with the future not yet hidden."""
        queries, weights = self.queries[..., :-1], self.queries[..., -1]
        by_head = torch.einsum("qrhd,krd->qrhk", queries, self.keys[:, :, 0]).relu()
        return torch.einsum("qrh,qrhk->qrk", weights, by_head)

    def is_beyond(self, count: int) -> Tensor:
        """[query, 1, count]: whether each of the numbers below `count` exceeds its position."""
        numbers = torch.arange(max(count, len(self.keys)), device=self.keys.device)
        return numbers[:count] > numbers[: len(self.keys)][-len(self.queries) :, None, None]

    @torch.no_grad()
    def best_keys(self, count: int) -> Tensor:
        """[query, row, count]: their numbers, the best first. If there are too few, it repeats."""
        chosen = self.keys.new_zeros(*self.queries.shape[:2], count, dtype=torch.int32)
        for own, block in self.blocks():
            scores = block.scores().masked_fill_(block.is_beyond(len(block.keys)), -torch.inf)
            best = scores.topk(min(count, len(block.keys))).indices
            chosen[own, :, : best.shape[2]] = best
        return torch.where(self.is_beyond(count), chosen[..., :1], chosen)

    def divergence(self, chosen: Tensor, target: Tensor) -> Tensor:
        """[query, row]: KL(target, softmax of the scores), both over the chosen keys."""
        parts = [
            checkpoint(_divergence, *block, chosen[own], target[own], use_reentrant=False)
            for own, block in self.blocks()
        ]
        return torch.cat(parts)


def _divergence(queries: Tensor, keys: Tensor, chosen: Tensor, target: Tensor) -> Tensor:
    block = Index(queries, keys)
    is_repeat = block.is_beyond(chosen.shape[2])
    scores = block.scores().gather(2, chosen.long()).masked_fill(is_repeat, -torch.inf)
    target = target.masked_fill(is_repeat, 0)
    log_shares = scores.log_softmax(2).masked_fill(is_repeat, 0)
    return (torch.xlogy(target, target) - target * log_shares).sum(2)


class _Weights(nn.Module):
    """Calling it gives them, once Megatron's hook has waited for overlap_param_gather."""

    def forward(self, dtype: torch.dtype) -> list[Tensor]:
        return [each.to(dtype) for each in (*self.parameters(), *self.buffers())]


class Indexer(nn.Module):
    """No gradient passes from it to the rest of the model."""

    def __init__(self, config: Any, block: SparseAttentionBlock) -> None:
        super().__init__()
        self.block, self.is_sequence_parallel = block, config.sequence_parallel
        self.linear_wq_b, self.linear_wk = _Weights(), _Weights()
        self.k_norm, self.linear_weights_proj = _Weights(), _Weights()
        for tensor in block.indexer_tensors():
            owner, _, name = tensor.name.partition(".")
            module = self.get_submodule(owner)
            if tensor.is_buffer:
                module.register_buffer(name, torch.zeros(tensor.shape))
            else:
                module.register_parameter(name, replicated_parameter(config, *tensor.shape))

    def forward(self, hidden: Tensor, query_latent: Tensor, layout: RowLayout) -> Index:
        """For all positions of this context rank."""
        hidden, query_latent, dtype = hidden.detach(), query_latent.detach(), hidden.dtype
        options, size = self.block.indexer, self.block.indexer.head_size
        queries = functional.linear(query_latent, *self.linear_wq_b(dtype))
        keys = functional.linear(hidden, *self.linear_wk(dtype))
        gain, bias = self.k_norm(dtype)
        keys = functional.layer_norm(keys, (size,), gain, bias, INDEXER_NORM_EPSILON)
        weights = functional.linear(hidden.float(), *self.linear_weights_proj(torch.float32))
        queries, keys, weights = map(self._of_all_tensor_ranks, (queries, keys, weights))
        queries, keys = queries.unflatten(2, (-1, size)), keys[:, :, None]
        if self.block.rope is not None:
            rope = layout.ropes[self.block.rope]
            queries = rotated(queries, rope, options.rope_interleaved)
            keys = rotated(keys, rope, options.rope_interleaved)
        weights = weights[..., None] * (options.num_heads * size) ** -0.5
        return Index(torch.cat([queries.float(), weights], dim=3), keys.float())

    def _of_all_tensor_ranks(self, own: Tensor) -> Tensor:
        if not self.is_sequence_parallel:
            return own
        # Every rank computes the same loss from them, so backward takes its own part, and no sum.
        return tensor_parallel.gather_from_sequence_parallel_region(
            own, False, parallel_state.get_tensor_model_parallel_group()
        )
