"""Latent attention over the keys that an indexer chooses, as in DeepSeek-V3.2 (DSA)."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from launcher.families.blocks.base import FP32, Handover, Keeping
from launcher.families.blocks.latent_attention import LatentAttentionBlock
from launcher.families.blocks.norm import NormBlock
from launcher.families.tensors import Normal, Role, TensorSpec
from launcher.options.blocks import IndexerOptions

INDEXER_NORM_EPSILON = 1e-6
# A key's number is handed on as this many digits of base 256, which any 16-bit type holds exactly.
DIGITS = 3


@dataclass(frozen=True)
class SparseAttentionBlock(LatentAttentionBlock):
    """Every tensor rank holds the whole indexer."""

    builder = "launcher.model.attention.sparse:sparse_attention_spec"

    indexer: IndexerOptions = field(kw_only=True)
    # It has no indexer, and takes the choice of the last layer that has one.
    shares_choice: bool = False

    @property
    def choice(self) -> Handover:
        return Handover("chosen keys", DIGITS * self.indexer.top_k)

    @property
    def trains_indexer(self) -> bool:
        return bool(self.indexer.loss_weight) and not self.shares_choice

    def takes(self) -> tuple[Handover, ...]:
        return (self.choice,) if self.shares_choice else ()

    def offers(self) -> tuple[Handover, ...]:
        return () if self.shares_choice else (self.choice,)

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        if not self.shares_choice:
            yield from (tensor.under("indexer") for tensor in self.indexer_tensors())

    def indexer_tensors(self) -> list[TensorSpec]:
        """Without its loss they are buffers, so that not even weight decay moves them."""
        heads, size = self.indexer.num_heads, self.indexer.head_size
        shapes = {
            "linear_wq_b": (heads * size, self.latent.query_rank or self.hidden_size),
            "linear_wk": (size, self.hidden_size),
            "linear_weights_proj": (heads, self.hidden_size),
        }
        # Like a router, it only chooses: it gets no adapter, and never multiplies in FP8.
        tensors = [
            TensorSpec(f"{name}.weight", shape, Role.ROUTER, Normal(self.std))
            for name, shape in shapes.items()
        ]
        norm = NormBlock(size, is_layer_norm=True, is_zero_centered=False)
        tensors += [tensor.under("k_norm") for tensor in norm.tensors()]
        return [replace(tensor, is_buffer=not self.trains_indexer) for tensor in tensors]

    def flops_without_weights(self, seq_length: int) -> float:
        """The keys that are not chosen are masked, so they cost as much as the others."""
        attention = super().flops_without_weights(seq_length)
        if self.shares_choice or not (self.trains_indexer or seq_length > self.indexer.top_k):
            return attention
        scores = self.core.flops(self.indexer.num_heads * self.indexer.head_size, seq_length)
        return attention + (scores if self.trains_indexer else scores / 3)

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        # Selective recompute leaves this block alone: its core keeps little but its inputs.
        size, options = sum(super().kept_bytes(keeping).values()), self.indexer
        count = min(options.top_k, keeping.seq_length)
        if self.trains_indexer or keeping.seq_length > options.top_k:
            size += count * FP32  # the keys' numbers
        if self.trains_indexer:  # the loss's target, and the indexer's queries, key and weights
            size += (count + (options.num_heads + 1) * (options.head_size + 1)) * FP32
        return {"attention": size}
