"""What every kind of block says of itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from launcher.families.tensors import Constant, Fusion, Normal, Role, Split, TensorSpec
from launcher.options.finetune import LoraOptions
from launcher.options.parallel import ParallelOptions

FP32 = 4


class Copies(NamedTuple):
    """Tensors that a block has many times over, as `prefix.0`, `prefix.1` and so on."""

    prefix: str
    tensors: tuple[TensorSpec, ...]
    total: int
    # How many of them one token passes through.
    active: int


class Handover(NamedTuple):
    """Values for each token that a block hands on to later layers, beside the residual stream."""

    name: str
    width: int
    # A tensor rank has a part of the width, for all positions. Otherwise it is like the stream.
    is_split: bool = False

    def local_width(self, parallel: ParallelOptions) -> int:
        """For each of a rank's positions of the stream."""
        return self.width // (parallel.tensor if self.is_split and not parallel.sequence else 1)


@dataclass(frozen=True)
class Keeping:
    """What decides how much a block keeps for backward: the layout, the types and the kernels."""

    parallel: ParallelOptions
    lora: LoraOptions | None
    seq_length: int
    micro_batch_size: int
    value_bytes: int
    dropout_mask_bytes: int
    # Without it, anything but plain attention is computed in blocks of queries.
    has_full_flash_attention: bool
    # A trained linear layer then keeps a copy of its input, of one byte a value.
    multiplies_in_fp8: bool = False

    def stream_width(self, hidden_size: int) -> float:
        """A rank's share of the residual stream, for each token."""
        return hidden_size / (self.parallel.tensor if self.parallel.sequence else 1)

    def linear_input(self, lora_target: str, width: float, is_kept_anyway: bool = False) -> float:
        """Bytes of a linear layer's input, which a frozen one without an adapter does not need."""
        lora = self.lora
        if lora and lora_target not in lora.targets:
            return 0
        if self.multiplies_in_fp8 and not lora:
            return width
        narrow = lora.rank * self.value_bytes if lora else 0
        if lora and lora.dropout:
            return width * (self.value_bytes + self.dropout_mask_bytes) + narrow
        return narrow + (0 if is_kept_anyway else width * self.value_bytes)


@dataclass(frozen=True)
class Block(ABC):
    """A part of a layer. It fills one slot of Megatron's layer, such as `mlp`."""

    # "package.module:function", from the TransformerConfig and the block to the slot's module spec.
    # It is text, so that describing a model needs no torch.
    builder: ClassVar[str]

    @abstractmethod
    def tensors(self) -> Iterator[TensorSpec]:
        """Its parameters and buffers, named from inside it, without those of `experts`."""

    def experts(self) -> Copies | None:
        """Those that `parallel.expert` shares out."""
        return None

    def takes(self) -> tuple[Handover, ...]:
        """Each comes from the last block before it that offers it."""
        return ()

    def offers(self) -> tuple[Handover, ...]:
        return ()

    def split_sizes(self) -> dict[str, int]:
        """The sizes that `parallel.tensor` must divide, by the key that sets each."""
        return {}

    def flops_without_weights(self, seq_length: int) -> float:
        """For one token, forward and backward. Matmuls with its tensors are counted from those."""
        return 0

    @abstractmethod
    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        """What one rank keeps for backward for each of its tokens, by part."""


def linear(
    name: str,
    shape: tuple[int, int],
    split: Split | None,
    std: float,
    has_bias: bool = False,
    fusion: Fusion | None = None,
) -> Iterator[TensorSpec]:
    """A linear layer's tensors. `shape` is (outputs, inputs), and LoRA knows it by `name`."""
    yield TensorSpec(f"{name}.weight", shape, Role.MATRIX, Normal(std), split, fusion, name)
    if has_bias:
        bias_split = split if split is not None and split.dim == 0 else None
        yield TensorSpec(f"{name}.bias", shape[:1], Role.BIAS, Constant(0), bias_split, fusion)
