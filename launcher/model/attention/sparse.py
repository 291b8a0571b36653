"""Latent attention over the keys that an indexer chooses, and the loss that trains the indexer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from launcher.devices.kernels.blocked_attention import Scoring, chosen_attention, chosen_weights
from launcher.families.blocks.sparse_attention import DIGITS, SparseAttentionBlock
from launcher.model.attention import RowLayout
from launcher.model.attention.indexer import Index, Indexer
from launcher.model.attention.latent import LatentAttention
from launcher.model.spec import latent_attention_spec


def sparse_attention_spec(config: Any, block: SparseAttentionBlock) -> Any:
    return replace(latent_attention_spec(config, block), module=SparseAttention)


class IndexerTally(NamedTuple):
    """Shared by a rank's indexers, for one step."""

    # What the sum of a layer's losses is multiplied by in backward.
    weight: Tensor
    # The sum of the tokens' losses, and their number.
    sums: Tensor


class SparseAttention(LatentAttention):
    """It works through blocks of queries, and hides the keys that a query has not chosen."""

    block: SparseAttentionBlock
    # Set by the step, if the indexer is trained.
    tally: IndexerTally | None = None

    def __init__(self, config: Any, block: SparseAttentionBlock, **options: Any) -> None:
        super().__init__(config, block, **options)
        self.indexer = None if block.shares_choice else Indexer(config, block)
        self.scoring = Scoring(self.core_attention.scale)
        # Its core keeps little but its inputs.
        self.recomputes_core = False

    def core_for(
        self, hidden: Tensor, query_latent: Tensor, layout: RowLayout
    ) -> Callable[..., Tensor]:
        choice, top_k = self.block.choice, self.block.indexer.top_k
        positions = len(hidden) * (self.group.size() if self.config.sequence_parallel else 1)
        longest = positions * self.config.context_parallel_size
        if layout.segments is not None:
            longest = max(layout.segments.lengths)
        learns = self.tally is not None and self.training and torch.is_grad_enabled()
        is_wanted = self.indexer is not None and choice in layout.wanted
        if longest <= top_k:
            # Every key is chosen, so no later layer reads the choice.
            if is_wanted:
                layout.handed[choice] = hidden.new_zeros(*hidden.shape[:2], choice.width)
            if not learns:
                return super().core_for(hidden, query_latent, layout)
        if self.indexer is None:
            return partial(self._attend, layout, self.from_digits(layout.handed[choice]), None)
        index = self.indexer(hidden, query_latent, layout)
        runs = [Index(*each) for each in layout.runs([index.queries], [index.keys])]
        chosen = torch.cat([each.best_keys(min(top_k, longest)) for each in runs])
        if is_wanted and longest > top_k:
            layout.handed[choice] = self.as_digits(chosen)
        return partial(self._attend, layout, chosen, runs if learns else None)

    def _attend(
        self,
        layout: RowLayout,
        chosen: Tensor,
        to_train: Sequence[Index] | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        runs = layout.runs([chosen, query], [key, value])
        output = torch.cat([chosen_attention(self.scoring, *each) for each in runs]).flatten(2)
        if to_train is None or self.tally is None:
            return output
        # As in DeepSeek's report, the target is the mean of all heads' weights.
        target = torch.cat([chosen_weights(self.scoring, *each) for each in runs])
        if self.group.size() > 1:
            dist.all_reduce(target, group=self.group)
        by_run = zip(
            to_train, layout.runs([chosen, target / self.block.num_heads], []), strict=True
        )
        losses = torch.cat([index.divergence(*own) for index, own in by_run])
        assert layout.is_padding is not None
        is_real = ~layout.is_padding.t()
        total = (losses * is_real).sum()
        self.tally.sums.add_(torch.stack([total.detach(), is_real.sum().float()]))
        return _WithLoss.apply(output, total * self.tally.weight)

    def as_digits(self, chosen: Tensor) -> Tensor:
        """For this rank's positions of the residual stream."""
        if self.config.sequence_parallel:
            chosen = chosen.chunk(self.group.size())[self.group.rank()]
        return torch.cat([chosen // 256**place % 256 for place in range(DIGITS)], dim=2)

    def from_digits(self, digits: Tensor) -> Tensor:
        by_place = digits.detach().int().chunk(DIGITS, dim=2)
        chosen = torch.stack([each * 256**place for place, each in enumerate(by_place)])
        chosen = chosen.sum(0, dtype=torch.int32)
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(chosen, group=self.group)
        return chosen


class _WithLoss(torch.autograd.Function):
    """Backward through `values` also goes through `loss`, on whichever stage they are."""

    @staticmethod
    def forward(context: Any, values: Tensor, loss: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, upstream.new_ones((), dtype=torch.float32)
