"""Sends tokens to their experts and back, in a number of operators that no expert adds to.

The host waits for the device once, and only when an all-to-all needs its sizes.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from launcher.devices.kernels.first_order import first_order
from launcher.model.transformer_config import kernels_of


class Sorting(NamedTuple):
    """Rows in the order of their experts. A token has a row for each expert that it chose."""

    token_of_row: Tensor
    # [token, choice]
    rows_of_token: Tensor

    @classmethod
    def by(cls, experts: Tensor) -> "Sorting":
        """`experts` is [token, choice]."""
        # An NPU sorts integers on its slow cores.
        order = experts.flatten().float().argsort(stable=True)
        rows = torch.arange(len(order), device=order.device)
        rows_of_token = torch.empty_like(order).scatter_(0, order, rows).view_as(experts)
        return cls(order // experts.shape[1], rows_of_token)

    @classmethod
    def by_counting(cls, experts: Tensor, num_experts: int) -> tuple["Sorting", Tensor]:
        """As `by`, with each expert's rows. Compiled, it is a few kernels, and a GPU's sort many.

        No token may have an expert twice.
        """
        numbers = torch.arange(num_experts, device=experts.device)
        # [expert, token]: the expert's rows up to this token.
        so_far = (experts == numbers[:, None, None]).any(2).cumsum(1, dtype=torch.int32)
        counts = so_far[:, -1].long()
        before = counts.cumsum(0) - counts
        rows_of_token = before[experts] + so_far.t().gather(1, experts) - 1
        tokens = torch.arange(len(experts), device=experts.device)[:, None].expand_as(experts)
        token_of_row = experts.new_empty(experts.numel())
        token_of_row[rows_of_token] = tokens
        return cls(token_of_row, rows_of_token), counts

    def spread(self, tokens: Tensor) -> Tensor:
        return _LinearMap.apply(tokens, self._spread, self._collect)

    def collect(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _LinearMap.apply(rows, self._collect, self._spread)

    def place(self, values: Tensor) -> Tensor:
        """One value for each choice of each token, in the order of the rows."""
        values = values.flatten()
        return torch.empty_like(values).scatter(0, self.rows_of_token.flatten(), values)

    def _spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.token_of_row)

    def _collect(self, rows: Tensor) -> Tensor:
        if self.rows_of_token.shape[1] == 1:
            return rows.index_select(0, self.rows_of_token.flatten())
        return kernels_of(rows).sum_of_rows(rows.contiguous(), self.rows_of_token)


class _LinearMap(torch.autograd.Function):
    """A linear map, given with its transpose. Both only read, so no sum depends on a race."""

    @staticmethod
    def forward(context: Any, values: Tensor, function: Any, transpose: Any) -> Tensor:
        context.transpose = transpose
        return function(values)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.transpose(upstream), None, None


class Dispatcher(MoEAlltoAllTokenDispatcher):
    """For routing that drops nothing. Megatron's layer calls these six methods in this order."""

    # A user's router may give a token any number of experts, which the host must then wait for.
    chooses_top_k = True

    def dispatch_preprocess(
        self, hidden: Tensor, is_chosen: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        self.hidden_shape, self.weights_dtype = hidden.shape, weights.dtype
        # If a router chose fewer for a token, the others that it gets here have no weight.
        was_chosen, experts = is_chosen.float().topk(self._choices(is_chosen), sorted=False)
        if torch.compiler.is_compiling():
            self.own_sorting, counts = Sorting.by_counting(experts, self.num_experts)
        else:
            self.own_sorting, chosen = Sorting.by(experts), experts.flatten()
            ones = torch.ones_like(chosen)
            counts = chosen.new_zeros(self.num_experts).scatter_add_(0, chosen, ones)
        self._exchange_counts(counts)
        rows = self.own_sorting.spread(hidden.flatten(0, -2))
        weights = weights.gather(1, experts)
        if not self.chooses_top_k:
            weights = weights.where(was_chosen > 0, 0.0)
        return rows, self.own_sorting.place(weights)

    def _choices(self, is_chosen: Tensor) -> int:
        """How many rows each token gets. The tensor ranks must agree on it."""
        if self.chooses_top_k:
            return int(self.config.moe_router_topk)
        most = is_chosen.sum(1).max()
        if self.tp_size > 1:
            dist.all_reduce(most, dist.ReduceOp.MAX, self.tp_group)
        return max(1, int(most))

    def _exchange_counts(self, own_counts: Tensor) -> None:
        counts = own_counts
        if self.tp_ep_group.size() > 1:
            counts = own_counts.new_empty(self.tp_ep_group.size() * self.num_experts)
            dist.all_gather_into_tensor(counts, own_counts, self.tp_ep_group)
        # [sender's tensor rank, sender's expert rank, receiver's expert rank, its expert]
        counts = counts.view(self.ep_size, self.tp_size, self.ep_size, -1).transpose(0, 1)
        expert_rank = self.ep_group.rank()
        self.arriving = counts[:, :, expert_rank]
        if self.ep_size > 1:
            sizes = counts.sum(3).tolist()
            self.sent_sizes = sizes[self.tp_rank][expert_rank]
            received = [[sender[expert_rank] for sender in senders] for senders in sizes]
            self.received_sizes = received[self.tp_rank]
            self.rows_of_tensor_ranks = [sum(each) for each in received]

    def token_dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.ep_size == 1:
            return rows, weights
        sizes = self.received_sizes, self.sent_sizes
        return (
            tensor_parallel.all_to_all(self.ep_group, rows, *sizes),
            tensor_parallel.all_to_all(self.ep_group, weights, *sizes),
        )

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.tp_size > 1:
            rows, weights = self._gathered(rows), self._gathered(weights)
        self.arrival_sorting: Sorting | None = None
        has_rows = torch.compiler.is_compiling() or len(rows) > 0
        if self.tp_ep_group.size() > 1 and self.num_local_experts > 1 and has_rows:
            # They come by sender first, and by expert within that.
            runs = torch.repeat_interleave(self.arriving.flatten(), output_size=len(rows))
            self.arrival_sorting = sorting = Sorting.by(runs[:, None] % self.num_local_experts)
            rows, weights = sorting.spread(rows), sorting.place(weights)
        return rows, self.arriving.sum((0, 1)), weights

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        if self.arrival_sorting is not None:
            rows = self.arrival_sorting.collect(rows)
        if self.tp_size == 1:
            return rows
        if self.ep_size == 1:
            summed = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                rows.to(self.weights_dtype), group=self.tp_group
            )
            return summed.to(rows.dtype)
        sizes = self.rows_of_tensor_ranks
        own = sizes[self.tp_rank]
        parts = tensor_parallel.all_to_all(self.tp_group, rows, [own] * self.tp_size, sizes)
        return parts.view(self.tp_size, own, rows.shape[1]).sum(0)

    def _gathered(self, own: Tensor) -> Tensor:
        """From all tensor ranks. Unequal parts need an all-to-all, which the compiler takes."""
        if self.ep_size == 1:
            return tensor_parallel.gather_from_sequence_parallel_region(own, group=self.tp_group)
        copies, sizes = torch.cat([own] * self.tp_size), self.rows_of_tensor_ranks
        sent = [sizes[self.tp_rank]] * self.tp_size
        return tensor_parallel.all_to_all(self.tp_group, copies, sizes, sent)

    def token_combine(self, rows: Tensor, *unused: Any, **options: Any) -> Tensor:
        if self.ep_size == 1:
            return rows
        return tensor_parallel.all_to_all(self.ep_group, rows, self.sent_sizes, self.received_sizes)

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self.own_sorting.collect(rows).view(self.hidden_shape)
