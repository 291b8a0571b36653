"""What mixes a row's tokens: attention, latent attention and the delta net."""

from dataclasses import dataclass, field

from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from launcher.devices.kernels.portable import Segments
from launcher.families.blocks.rope import Rope
from launcher.model.inputs.micro_batch import Samples


@dataclass
class RowLayout(PackedSeqParams):
    """What attention knows of a micro-batch. Megatron hands it down as `packed_seq_params`."""

    # None: each row is one sequence. Under context parallelism, the lengths before the split.
    segments: Segments | None = None
    # Puts the context ranks' positions, end to end, back in order.
    natural_order: Tensor | None = None
    # The cosines and sines of each rope that a layer has, [position, row, 1, pairs].
    ropes: dict[Rope, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # This rank's share of the tokens that the routers see.
    samples: Samples | None = None
    # The inverse of `natural_order`, if the context ranks exchange heads and gather no keys.
    rank_order: Tensor | None = None
