"""Causal self-attention with grouped queries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.families.blocks.base import Block, Keeping, linear
from launcher.families.blocks.norm import NormBlock
from launcher.families.blocks.rope import Rope
from launcher.families.tensors import Constant, Fusion, Role, Split, TensorSpec
from launcher.options.parallel import ParallelOptions


class AttentionCore(NamedTuple):
    """How the core of attention makes weights of queries and keys."""

    # Tokens seen, the current one included. None: all that came before.
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    # What multiplies the scores. None: 1 / sqrt(head size).
    scale: float | None = None
    dropout: float = 0.0

    def tensors(self, num_heads: int) -> Iterator[TensorSpec]:
        if self.has_sinks:
            name = "core_attention.softmax_offset"
            yield TensorSpec(name, (num_heads,), Role.OTHER, Constant(0), Split(0))

    def flops(self, widths: int, seq_length: int) -> float:
        """For one token. `widths` is that of all query heads plus that of their output."""
        seen = min(self.window or seq_length, seq_length)
        # The first tokens of a row have fewer before them. Backward costs twice the forward pass.
        return 6.0 * widths * seen * (1 - seen / (2 * seq_length))

    def kept_bytes(
        self, keeping: Keeping, key_heads: int, key_and_value: float, output: float
    ) -> float:
        """Beyond a rank's own Q, K, V and output. Selective recompute drops this part."""
        ranks, length = keeping.parallel.context, keeping.seq_length
        if ranks == 1:
            return 0
        if keeping.parallel.exchanges_heads:
            # A fused kernel keeps its output as well, from before the exchange.
            is_fused = keeping.has_full_flash_attention or not (
                self.window or self.soft_cap or self.has_sinks
            )
            copies = key_head_copies(key_heads, keeping.parallel)
            return (copies * key_and_value + is_fused * output) * keeping.value_bytes
        chunk = length / (2 * ranks)
        seen = float(ranks)  # the whole row's keys and values
        if self.window and 2 * (chunk + self.window) < length:
            seen = (chunk + self.window - 1) / chunk
        # A fused kernel keeps the output's two pieces as well.
        pieces = output if keeping.has_full_flash_attention else 0
        return (seen * key_and_value + pieces) * keeping.value_bytes


PLAIN_CORE = AttentionCore()


def key_head_copies(key_heads: int, parallel: ParallelOptions) -> int:
    """Under `all_to_all`, how many context ranks get each key head."""
    return parallel.context // math.gcd(key_heads // parallel.tensor, parallel.context)


@dataclass(frozen=True)
class AttentionBlock(Block):
    """The fused QKV layer, any norms of the heads, and the output projection."""

    builder = "launcher.model.spec:attention_spec"

    hidden_size: int
    num_heads: int
    num_query_groups: int
    head_size: int
    has_qkv_bias: bool
    has_output_bias: bool
    # For each query head and key head.
    head_norm: NormBlock | None
    rope: Rope | None
    std: float
    output_std: float
    # The QKV layer also makes a gate for each value of the heads' output.
    has_gate: bool = False
    core: AttentionCore = PLAIN_CORE
    # For all query heads as one vector, and all key heads as another. Its width does not matter.
    all_heads_norm: NormBlock | None = None
    # As `model.query_growth`.
    query_growth: float | None = None

    @property
    def query_rope(self) -> Rope | None:
        return self.rope and replace(self.rope, growth=self.query_growth or self.rope.growth)

    @property
    def fusion(self) -> Fusion:
        """Each group's queries, gates, key and value lie together, so a rank gets whole groups."""
        size, groups = self.head_size, self.num_query_groups
        return Fusion(
            (*[self.num_heads * size // groups] * (1 + self.has_gate), size, size), groups
        )

    def tensors(self) -> Iterator[TensorSpec]:
        hidden, size, groups = self.hidden_size, self.head_size, self.num_query_groups
        queries, fusion = self.num_heads * size, self.fusion
        shape = (groups * sum(fusion.rows), hidden)
        yield from linear("linear_qkv", shape, Split(0), self.std, self.has_qkv_bias, fusion)
        if self.head_norm is not None:
            for name in ("q_layernorm", "k_layernorm"):
                yield from (tensor.under(name) for tensor in self.head_norm.tensors())
        if (norm := self.all_heads_norm) is not None:
            for name, width in ("q_norm", queries), ("k_norm", groups * size):
                whole = replace(norm, width=width).tensors()
                yield from (replace(tensor, split=Split(0)).under(name) for tensor in whole)
        yield from self.core.tensors(self.num_heads)
        yield from linear(
            "linear_proj", (hidden, queries), Split(1), self.output_std, self.has_output_bias
        )

    def split_sizes(self) -> dict[str, int]:
        return {"model.num_heads": self.num_heads, "model.num_query_groups": self.num_query_groups}

    def flops_without_weights(self, seq_length: int) -> float:
        return self.core.flops(2 * self.num_heads * self.head_size, seq_length)

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        parallel, value_bytes = keeping.parallel, keeping.value_bytes
        query = self.num_heads * self.head_size / parallel.tensor
        key = self.num_query_groups * self.head_size / parallel.tensor
        # Q, K and V are views that hold the whole QKV output. Rope and QK norms make new Q and K.
        size = (2 * query + 2 * key) * value_bytes
        size += keeping.linear_input("linear_qkv", keeping.stream_width(self.hidden_size))
        size += keeping.linear_input("linear_proj", query, is_kept_anyway=not self.has_gate)
        if self.has_gate:  # in the QKV output, and after its sigmoid
            size += 2 * query * value_bytes
        if self.rope or self.head_norm or self.all_heads_norm:
            size += (query + key) * value_bytes
            if parallel.context > 1:  # K and V are gathered, so only the new Q stays
                size -= (query + 3 * key) * value_bytes
            elif not (self.head_norm or self.has_gate):  # V is copied, which frees the QKV output
                size -= (query + key) * value_bytes
        elif parallel.exchanges_heads:  # the exchange makes new Q, K and V
            size -= 2 * key * value_bytes
        if self.head_norm:
            # A norm's input is a view of the QKV output too, but grouped queries are copied.
            is_copied = self.num_query_groups not in (parallel.tensor, self.num_heads)
            size += is_copied * query * value_bytes
        if self.all_heads_norm:  # its input and, if it is split, the heads before their gain
            size += (1 + (parallel.tensor > 1)) * (query + key) * value_bytes
        core = self.core.kept_bytes(keeping, self.num_query_groups, 2 * key, query)
        if self.core.dropout and not keeping.has_full_flash_attention and not self.core.window:
            core += 2 * (query - key) * value_bytes  # K and V are repeated for every query head
        return {"attention": size, "attention core": core}
