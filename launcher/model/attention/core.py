"""The core of attention: plain rows, packed samples, and rows split over context ranks."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from launcher.devices.kernels import traced
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.portable import Segments
from launcher.model.attention import RowLayout
from launcher.model.attention.head_exchange import HeadExchange
from launcher.model.layers.random_streams import announce_draw, own_random_stream
from launcher.model.transformer_config import kernels_of


class CoreAttention(nn.Module):
    """Causal attention that, unlike Megatron's own, never holds the whole score matrix.

    With a `window`, a token sees itself and the `window - 1` before it. `soft_cap` bounds the
    scaled scores by tanh. `sink_heads` is this rank's number of query heads, if each has a learned
    sink. Values may be of another size than queries and keys.
    """

    def __init__(
        self,
        config: Any,
        softmax_scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sink_heads: int = 0,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.scale = softmax_scale or config.kv_channels**-0.5
        self.window, self.soft_cap = window, soft_cap
        self.dropout = config.attention_dropout
        self.is_sequence_parallel = config.sequence_parallel
        self.softmax_offset: nn.Parameter | None = None
        if sink_heads:
            self.softmax_offset = nn.Parameter(torch.zeros(sink_heads, dtype=config.params_dtype))
            tensor_parallel.set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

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
            announce_draw(query.device)
            return self._attend(query, key, value, packed_seq_params, self.dropout).flatten(2)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, dropout: float
    ) -> Tensor:
        sinks, segments = self.softmax_offset, layout.segments
        if layout.spans is not None:
            return self._attend_to_spans(query, key, value, layout, dropout)
        if (exchange := HeadExchange.of(layout)) is None:
            return self._run_kernel(query, key, value, sinks, segments, dropout)
        query, key, value = exchange.to_whole_rows(query, key, value)
        own_sinks = None if sinks is None else exchange.own_heads(sinks)
        output = self._run_kernel(query, key, value, own_sinks, segments, dropout)
        return exchange.to_all_heads(output)

    def _run_kernel(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: Segments | None,
        dropout: float,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            scoring = Scoring(self.scale, dropout, self.window, self.soft_cap)
            return traced.attention(query, key, value, sinks, scoring, segments)
        kernels = kernels_of(query)
        if segments is not None and len(segments.lengths) == 1:
            segments = None
        longest = len(key) if segments is None else max(segments.lengths)
        window = self.window if self.window and self.window < longest else None
        if sinks is not None:
            kernel = kernels.sink_attention
        elif self.soft_cap:
            kernel = kernels.capped_attention
        elif window:
            kernel = kernels.window_attention
        elif segments is None:
            return kernels.attention(query, key, value, self.scale, dropout)
        else:
            return kernels.packed_attention(query, key, value, segments, self.scale, dropout)
        scoring = Scoring(self.scale, dropout, window, self.soft_cap)
        return kernel(query, key, value, sinks, scoring, segments)

    def _attend_to_spans(
        self, query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, dropout: float
    ) -> Tensor:
        assert layout.spans is not None
        segments, sinks = layout.spans.segments, self.softmax_offset
        key, value = layout.seen([key, value])
        if torch.compiler.is_compiling():
            return self._run_kernel(query, key, value, sinks, segments, dropout)
        outputs, most_keys = [], max(segments.key_lengths or segments.lengths)
        for queries, *seen in segments.split(query, key, value):
            if self.window and 2 * (len(queries) + self.window) < most_keys:
                # Copies, so that backward does not keep all the keys alive.
                seen = [part[-(len(queries) + self.window - 1) :].clone() for part in seen]
            outputs.append(self._run_kernel(queries, seen[0], seen[1], sinks, None, dropout))
        return torch.cat(outputs)
