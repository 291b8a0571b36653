"""One tensor of a model, as the whole model has it: no layout, and no torch."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self

from launcher.options.finetune import LoraOptions
from launcher.options.optimizer import ParameterFacts

# Each tensor rank's rows of the vocabulary are a multiple of this, which accelerators prefer.
VOCAB_MULTIPLE = 8
SKIPPED = -1


class Role(StrEnum):
    """What a tensor is for. FLOP counts, LoRA and the optimizers' exemptions go by it."""

    EMBEDDING = "embedding"
    OUTPUT = "output"
    MATRIX = "matrix"
    ROUTER = "router"
    ADAPTER = "adapter"
    BIAS = "bias"
    NORM = "norm"
    OTHER = "other"


ALSO_TRAINED_ROLES = {
    "embedding": Role.EMBEDDING,
    "output_layer": Role.OUTPUT,
    "norms": Role.NORM,
    "router": Role.ROUTER,
}


@dataclass(frozen=True)
class Constant:
    """Every value starts as this one."""

    value: float


@dataclass(frozen=True)
class Normal:
    """Values are drawn from a normal distribution around 0."""

    std: float


@dataclass(frozen=True)
class Uniform:
    """Values are drawn evenly between `-bound` and `bound`."""

    bound: float


@dataclass(frozen=True)
class LogOfUniform:
    """Values are the logarithms of numbers drawn evenly between `low` and `high`."""

    low: float
    high: float


Initialisation = Constant | Normal | Uniform | LogOfUniform


class Split(NamedTuple):
    """How the tensor ranks share a tensor."""

    dim: int
    # Each rank has a share of each of this many equal sections, such as SwiGLU's gate and up.
    sections: int = 1
    # Then the shares are padded to VOCAB_MULTIPLE. The padding is stored nowhere.
    is_vocabulary: bool = False

    def local_size(self, full_size: int, ranks: int) -> int:
        if self.is_vocabulary:
            return VOCAB_MULTIPLE * math.ceil(full_size / ranks / VOCAB_MULTIPLE)
        return full_size // ranks


BY_VOCABULARY = Split(0, is_vocabulary=True)


class Fusion(NamedTuple):
    """How one tensor's rows hold several matrices: for each group, so many rows of each."""

    rows: tuple[int, ...]
    groups: int = 1
    # Whether an optimizer of whole matrices takes them all as one.
    is_one_matrix: bool = False


@dataclass(frozen=True)
class TensorSpec:
    """A parameter or a buffer. Inside a block its name is relative, and in a model it is global."""

    name: str
    shape: tuple[int, ...]
    role: Role
    initialisation: Initialisation
    # None: every tensor rank holds all of it.
    split: Split | None = None
    fusion: Fusion | None = None
    # The entry of `finetune.lora.targets` that gives this weight an adapter.
    lora_target: str | None = None
    # Under `finetune.lora.separate_parts`: for each matrix of the fusion, the number of its A.
    # A matrix that has none is SKIPPED, and its rows of B stay zero.
    lora_parts: tuple[int, ...] = ()
    # A buffer gets no gradient. It stays in fp32, is the same on all data ranks, and is saved.
    is_buffer: bool = False
    # Of a tied embedding: it is the output layer too.
    is_tied_output: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def for_optimizer(self) -> ParameterFacts:
        # A linear layer with one output, such as a shared expert's gate, is only a vector.
        is_vector = self.role is Role.MATRIX and (len(self.shape) != 2 or 1 in self.shape)
        return ParameterFacts(self.name, self.shape, Role.OTHER if is_vector else self.role)

    def under(self, prefix: str) -> Self:
        return replace(self, name=f"{prefix}.{self.name}")

    def with_vocabulary(self, size: int) -> Self:
        """The same tensor in a model with at most this many tokens."""
        if self.split is None or not self.split.is_vocabulary:
            return self
        return replace(self, shape=(min(size, self.shape[0]), *self.shape[1:]))

    def local_shape(self, tensor_ranks: int) -> tuple[int, ...]:
        if self.split is None:
            return self.shape
        shape = list(self.shape)
        shape[self.split.dim] = self.split.local_size(shape[self.split.dim], tensor_ranks)
        return tuple(shape)

    def is_trained(self, lora: LoraOptions | None) -> bool:
        if self.is_buffer or lora is None:
            return not self.is_buffer
        roles = {Role.ADAPTER, *(ALSO_TRAINED_ROLES[name] for name in lora.also_train or ())}
        return self.role in roles or (self.is_tied_output and Role.OUTPUT in roles)


def adapter_names(weight_name: str) -> tuple[str, str]:
    """The names of the factors A and B, whose matmul B @ A is added to this weight."""
    module = weight_name.removesuffix(".weight")
    return f"{module}.lora_a", f"{module}.lora_b"


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def adapters_of(weight: TensorSpec, lora: LoraOptions | None) -> tuple[TensorSpec, ...]:
    """The factor on the weight's split side is split like it, and the other is a replica."""
    if lora is None or weight.lora_target not in lora.targets:
        return ()
    (rows, columns), (down, up) = weight.shape, adapter_names(weight.name)
    by_rows = weight.split is not None and weight.split.dim == 0
    down_split, up_split = (None, weight.split) if by_rows else (weight.split, None)
    # The As of separate parts lie one below the other.
    count, drawn = max([0, *weight.lora_parts]) + 1, Uniform(columns**-0.5)
    fusion = Fusion((lora.rank,) * count) if count > 1 else None
    return (
        TensorSpec(down, (count * lora.rank, columns), Role.ADAPTER, drawn, down_split, fusion),
        TensorSpec(up, (rows, lora.rank), Role.ADAPTER, Constant(0), up_split, weight.fusion),
    )
