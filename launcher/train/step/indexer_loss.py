"""The loss that trains the indexers of sparse attention, beside any objective."""

import torch
from torch import Tensor

from launcher.model.attention.sparse import IndexerTally, SparseAttention
from launcher.train.state.local_model import LocalModel


class IndexerLoss:
    """Each layer adds its mean over the step's tokens. The logged figure is the layers' mean."""

    def __init__(self, state: LocalModel, weight: float) -> None:
        self.rank, self.weight, device = state.rank, weight, state.rank.device
        self.tally = IndexerTally(torch.zeros((), device=device), torch.zeros(2, device=device))
        for module in (module for chunk in state.chunks for module in chunk.modules()):
            if isinstance(module, SparseAttention) and module.block.trains_indexer:
                module.tally = self.tally

    def begin_step(self, token_weight: Tensor) -> None:
        """`token_weight` is what makes a mean of the tokens' gradients in the buffers."""
        self.tally.weight.copy_(self.weight * token_weight[0])
        self.tally.sums.zero_()

    def end_step(self) -> dict[str, Tensor]:
        # Each tensor rank has counted the same tokens, which leaves the mean as it is.
        self.rank.sum_over_ranks(sums := self.tally.sums)
        return {"indexer_loss": sums[0] / sums[1].clamp(min=1)}
