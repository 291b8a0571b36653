"""Context parallelism by all-to-all (Ulysses).

Outside attention a rank has some positions of all heads. Inside it has all positions of some heads.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from launcher.devices.kernels.first_order import first_order
from launcher.model.attention import RowLayout


class HeadExchange(NamedTuple):
    """The exchange among the context ranks, for one micro-batch."""

    group: Any
    # Puts the ranks' positions, end to end, in order. `rank_order` undoes that.
    natural_order: Tensor
    rank_order: Tensor

    @classmethod
    def of(cls, layout: RowLayout) -> "HeadExchange | None":
        """None without context parallelism."""
        if layout.natural_order is None:
            return None
        assert layout.rank_order is not None
        group = parallel_state.get_context_parallel_group()
        return cls(group, layout.natural_order, layout.rank_order)

    def to_whole_rows(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """This rank's heads of all three, in one collective."""
        ranks, groups = self.group.size(), key.shape[2]
        # Ranks whose queries share a key head each get a copy of it.
        if (copies := math.lcm(groups, ranks) // groups) > 1:
            key, value = (part.repeat_interleave(copies, dim=2) for part in (key, value))
        return self.whole_rows_of(query, key, value)

    def whole_rows_of(self, *parts: Tensor) -> list[Tensor]:
        """The ranks divide each one's heads."""
        ranks = self.group.size()
        by_rank = [part.unflatten(2, (ranks, -1)).flatten(3).movedim(2, 0) for part in parts]
        whole = _Exchange.apply(torch.cat(by_rank, dim=3), self, True)
        received = whole.split([each.shape[3] for each in by_rank], dim=2)
        return [
            each.unflatten(2, (-1, part.shape[3]))
            for each, part in zip(received, parts, strict=True)
        ]

    def to_all_heads(self, output: Tensor) -> Tensor:
        """This rank's positions of attention's output, as [position, row, head, head size]."""
        by_rank: Tensor = _Exchange.apply(output, self, False)
        return by_rank.movedim(0, 2).flatten(2, 3)

    def own_heads(self, of_each_head: Tensor) -> Tensor:
        return of_each_head.chunk(self.group.size())[self.group.rank()]


def _exchanged(values: Tensor, exchange: HeadExchange, makes_whole_rows: bool) -> Tensor:
    """From [rank, own position, ...] to [position, ...], or back."""
    if not makes_whole_rows:
        values = values.index_select(0, exchange.rank_order)
    sent = values.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=exchange.group)
    if makes_whole_rows:
        return received.flatten(0, 1).index_select(0, exchange.natural_order)
    return received.unflatten(0, (exchange.group.size(), -1))


class _Exchange(torch.autograd.Function):
    """It only moves values, so its gradient goes the other way."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, exchange: HeadExchange, makes_whole_rows: bool
    ) -> Tensor:
        context.way_back = exchange, not makes_whole_rows
        return _exchanged(values, exchange, makes_whole_rows)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _exchanged(upstream, *context.way_back), None, None
