"""The blocks that only Gemma 4 has."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from launcher.families.blocks.attention import AttentionBlock
from launcher.families.blocks.base import Block, Handover, Keeping
from launcher.families.blocks.experts import ExpertsBlock
from launcher.families.blocks.norm import NormBlock
from launcher.families.tensors import BY_VOCABULARY, Constant, Fusion, Normal, Role, TensorSpec

MIXTURE_NORMS = ("shared_input_norm", "shared_output_norm", "input_norm", "output_norm")


@dataclass(frozen=True)
class SharingAttentionBlock(AttentionBlock):
    """It norms its values without a gain, and may do without a matrix for them, or for keys too."""

    builder = "launcher.model.attention.sharing:sharing_attention_spec"

    # The values are the keys, from before their norm and rope.
    keys_are_values: bool = False
    # It takes the keys and values of the last layer that has its own, and a window if this has.
    shares_keys: bool = False

    @property
    def fusion(self) -> Fusion:
        matrices = 1 if self.shares_keys else 2 if self.keys_are_values else 3
        return super().fusion._replace(rows=super().fusion.rows[:matrices])

    @property
    def keys_and_values(self) -> Handover:
        name = f"keys and values of {'sliding' if self.core.window else 'full'} layers"
        return Handover(name, 2 * self.num_query_groups * self.head_size, is_split=True)

    def takes(self) -> tuple[Handover, ...]:
        return (self.keys_and_values,) if self.shares_keys else ()

    def offers(self) -> tuple[Handover, ...]:
        return () if self.shares_keys else (self.keys_and_values,)

    def tensors(self) -> Iterator[TensorSpec]:
        for tensor in super().tensors():
            if not (self.shares_keys and tensor.name.startswith("k_layernorm.")):
                yield tensor

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        parts = super().kept_bytes(keeping)
        # The values' norm keeps its input, and makes new ones.
        values = self.num_query_groups * self.head_size / keeping.parallel.tensor
        more = 0 if self.shares_keys else 2 * values * keeping.value_bytes
        return parts | {"attention": parts["attention"] + more}


@dataclass(frozen=True)
class NormedExpertsBlock(ExpertsBlock):
    """The router, the experts and the shared expert each norm the residual stream for themselves.

    The experts' sum and the shared expert's output are normed too, and each expert has a gain.
    """

    builder = "launcher.model.experts.normed_mixture:normed_mixture_spec"

    norm: NormBlock = field(kw_only=True)

    def tensors(self) -> Iterator[TensorSpec]:
        yield from super().tensors()
        yield TensorSpec("router.input_gain", (self.norm.width,), Role.OTHER, Constant(1))
        yield TensorSpec("router.expert_gains", (self.num_experts,), Role.OTHER, Constant(1))
        for name in MIXTURE_NORMS:
            yield from (tensor.under(name) for tensor in self.norm.tensors())

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        # The norms' input, the router's normed one, and the two outputs.
        return super().kept_bytes(keeping) | {"norms": 4 * self.norm.kept_bytes(keeping)["norms"]}


def layer_embedding(number: int, width: int) -> Handover:
    return Handover(f"embedding of layer {number}", width)


@dataclass(frozen=True)
class LayerEmbeddingsBlock(Block):
    """A narrow embedding for each layer: a table's row, and a projection of the embedded token."""

    builder = "launcher.model.layers.layer_embeddings:layer_embeddings_spec"

    vocab_size: int
    hidden_size: int
    num_layers: int
    # As wide as one layer's embedding.
    norm: NormBlock
    std: float

    def offers(self) -> tuple[Handover, ...]:
        return tuple(layer_embedding(n, self.norm.width) for n in range(self.num_layers))

    def tensors(self) -> Iterator[TensorSpec]:
        width, drawn = self.num_layers * self.norm.width, Normal(self.std)
        shape = (self.vocab_size, width)
        yield TensorSpec("table.weight", shape, Role.EMBEDDING, drawn, BY_VOCABULARY)
        yield TensorSpec("projection.weight", (width, self.hidden_size), Role.MATRIX, drawn)
        yield from (tensor.under("norm") for tensor in self.norm.tensors())

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        """Each layer counts its own part of the norm's input."""
        return {}


@dataclass(frozen=True)
class EmbeddingGateBlock(Block):
    """Adds a layer's own embedding to the residual stream, which gates it."""

    builder = "launcher.model.layers.layer_embeddings:embedding_gate_spec"

    embedding: Handover
    # As wide as the stream.
    norm: NormBlock
    std: float

    def takes(self) -> tuple[Handover, ...]:
        return (self.embedding,)

    def tensors(self) -> Iterator[TensorSpec]:
        shape = (self.embedding.width, self.norm.width)
        gate = TensorSpec("gate.weight", shape, Role.MATRIX, Normal(self.std))
        yield gate
        yield replace(gate, name="projection.weight", shape=shape[::-1])
        yield from (tensor.under("norm") for tensor in self.norm.tensors())

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        # The inputs of the gate and the norm. The embedding before and after its norm, the gate
        # before and after its activation, and their product.
        width = 2 * self.norm.width + 5 * self.embedding.width
        return {"layer embedding": keeping.stream_width(width) * keeping.value_bytes}


@dataclass(frozen=True)
class OutputScaleBlock(Block):
    """A fixed factor of a layer's output, the residual stream included."""

    builder = "launcher.model.layers.output_scale:output_scale_spec"

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec("factor", (1,), Role.OTHER, Constant(1), is_buffer=True)

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        return {}
