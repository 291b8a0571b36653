"""What mixes a row's tokens: attention, latent attention and the delta net."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from launcher.devices.kernels.portable import Segments
from launcher.families.blocks.base import Handover
from launcher.families.blocks.rope import Rope
from launcher.model.attention.spans import KeySpans
from launcher.model.inputs.micro_batch import Samples


@dataclass
class RopeTables:
    """The cosines and sines of each rope that a layer has, [position, row, 1, pairs]."""

    by_key: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __getitem__(self, rope: Rope) -> tuple[Tensor, Tensor]:
        return self.by_key[rope.key]


@dataclass
class RowLayout(PackedSeqParams):
    """What attention knows of a micro-batch. Megatron hands it down as `packed_seq_params`."""

    # None: each row is one sequence. Under context parallelism, the lengths before the split.
    segments: Segments | None = None
    # Puts the context ranks' positions, end to end, back in order.
    natural_order: Tensor | None = None
    ropes: RopeTables = field(default_factory=RopeTables)
    # This rank's share of the tokens that the routers see.
    samples: Samples | None = None
    # The inverse of `natural_order`.
    rank_order: Tensor | None = None
    # For the queries of shared prompts, and for those that meet the context ranks' gathered keys.
    spans: KeySpans | None = None
    # [row, position] of this context rank, where the model asks for it.
    is_padding: Tensor | None = None
    # A layer's own: what earlier ones have handed it, and what it is to add for later ones.
    handed: dict[Handover, Tensor] = field(default_factory=dict)
    wanted: tuple[Handover, ...] = ()

    def seen(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Keys and their like, as those of each of `spans` end to end."""
        if self.spans is None or not parts:
            return parts
        joined = torch.cat(list(parts), dim=3)
        if self.natural_order is not None:
            group = parallel_state.get_context_parallel_group()
            joined = tensor_parallel.gather_from_sequence_parallel_region(joined, group=group)
        sizes = [part.shape[3] for part in parts]
        return joined.index_select(0, self.spans.key_places).split(sizes, dim=3)

    def runs(
        self, of_queries: Sequence[Tensor], of_keys: Sequence[Tensor]
    ) -> list[Sequence[Tensor]]:
        """Each run of queries with the keys that it sees, of which it is the last positions."""
        segments = self.segments if self.spans is None else self.spans.segments
        if segments is None:
            return [(*of_queries, *of_keys)]
        pieces = [part.split(segments.lengths) for part in of_queries]
        pieces += [
            part.split(segments.key_lengths or segments.lengths) for part in self.seen(of_keys)
        ]
        return list(zip(*pieces, strict=True))
