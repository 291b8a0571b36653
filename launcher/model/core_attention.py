"""The core of attention: plain rows, packed samples, and rows split over context ranks."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from launcher.devices.kernels.portable import Segments
from launcher.model.layers import own_random_stream
from launcher.model.transformer_config import kernels_of


@dataclass
class RowLayout(PackedSeqParams):
    """What attention knows of a micro-batch. Megatron hands it down as `packed_seq_params`."""

    # None: each row is one sequence. Under context parallelism, the lengths before the split.
    segments: Segments | None = None
    # Puts the context ranks' positions, end to end, back in order.
    natural_order: Tensor | None = None
    # Rope's tables, [position, row, 1, pairs].
    cos: Tensor | None = None
    sin: Tensor | None = None


class CoreAttention(nn.Module):
    """Causal attention that, unlike Megatron's own, never holds the whole score matrix."""

    def __init__(self, config: Any, softmax_scale: float | None = None, **unused: Any) -> None:
        super().__init__()
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.dropout = config.attention_dropout
        self.is_sequence_parallel = config.sequence_parallel

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *,
        packed_seq_params: RowLayout,
        **unused: Any,
    ) -> Tensor:
        if not (self.training and self.dropout):
            return self._attend(query, key, value, packed_seq_params, 0.0).flatten(2)
        # Each tensor rank has other heads, so each draws its own dropout.
        with own_random_stream(self.is_sequence_parallel):
            return self._attend(query, key, value, packed_seq_params, self.dropout).flatten(2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, dropout: float
    ) -> Tensor:
        kernels = kernels_of(query)
        if layout.natural_order is not None:
            return self._attend_across_ranks(query, key, value, layout, dropout)
        if layout.segments is None or len(layout.segments.lengths) == 1:
            return kernels.attention(query, key, value, self.scale, dropout)
        return kernels.packed_attention(query, key, value, layout.segments, self.scale, dropout)

    def _attend_across_ranks(
        self, query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, dropout: float
    ) -> Tensor:
        """Gather all keys and values. Of each sequence's 2N chunks, rank R has R and 2N-1-R."""
        group = parallel_state.get_context_parallel_group()
        chunks = 2 * group.size()
        gathered = tensor_parallel.gather_from_sequence_parallel_region(
            torch.cat([key, value], dim=2), group=group
        )[layout.natural_order]
        lengths = [len(gathered)] if layout.segments is None else layout.segments.lengths
        queries = iter(query.split([length // chunks for length in lengths for _ in range(2)]))
        attention, outputs = kernels_of(query).attention, []
        for sequence in gathered.split(lengths):
            for chunk in (group.rank(), chunks - 1 - group.rank()):
                keys, values = sequence[: (chunk + 1) * len(sequence) // chunks].chunk(2, dim=2)
                outputs.append(attention(next(queries), keys, values, self.scale, dropout))
        return torch.cat(outputs)
