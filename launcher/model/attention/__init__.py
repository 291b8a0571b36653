"""What mixes a row's tokens: attention, latent attention and the delta net."""

from dataclasses import dataclass, field

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from launcher.devices.kernels.portable import Segments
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
    # The inverse of `natural_order`, if the context ranks exchange heads and gather no keys.
    rank_order: Tensor | None = None
    # For the queries of shared prompts, and for those that meet the context ranks' gathered keys.
    spans: KeySpans | None = None
