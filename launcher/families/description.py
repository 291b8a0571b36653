"""A model's structure, said once: its layers, their blocks, and every tensor. No torch."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from launcher.errors import UserError
from launcher.families.blocks.base import Block, Handover
from launcher.families.mup import at_width
from launcher.families.tensors import Role, TensorSpec, adapters_of
from launcher.options.finetune import LoraOptions

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
LAYERS = "decoder.layers"
MTP_LAYERS = "mtp.layers"

# Blocks by the slot of Megatron's layer that each fills, in the order that a token meets them.
Blocks = Mapping[str, Block]


class Repeated(NamedTuple):
    """A tensor, and how many like it there are. Counting by these never lists every expert."""

    tensor: TensorSpec
    total: int = 1
    # How many of them one token passes through.
    active: int = 1
    is_expert: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """Layers that are alike are one object."""

    blocks: Blocks
    lora: LoraOptions | None
    # Gives a weight of layer 0 its `lora_parts`. Routed experts have none, as in transformers.
    parts_of: Callable[[TensorSpec], tuple[int, ...]] | None = None

    def _own_tensors(self, slot: str) -> list[TensorSpec]:
        tensors = list(self.blocks[slot].tensors())
        for at, each in enumerate(tensors):
            if self.parts_of and each.lora_target and each.fusion:
                parts = self.parts_of(each.under(f"{LAYERS}.0.{slot}"))
                tensors[at] = replace(each, lora_parts=parts if any(parts) else ())
        return self._with_adapters(tensors)

    def _with_adapters(self, tensors: Iterable[TensorSpec]) -> list[TensorSpec]:
        return [each for tensor in tensors for each in (tensor, *adapters_of(tensor, self.lora))]

    @cached_property
    def repeated_tensors(self) -> list[Repeated]:
        """They have the names of layer 0's, and of its expert 0's."""
        repeated = []
        for slot, block in self.blocks.items():
            place = f"{LAYERS}.0.{slot}"
            repeated += [Repeated(each.under(place)) for each in self._own_tensors(slot)]
            if experts := block.experts():
                place += f".{experts.prefix}.0"
                repeated += [
                    Repeated(tensor.under(place), experts.total, experts.active, is_expert=True)
                    for tensor in self._with_adapters(experts.tensors)
                ]
        return repeated

    def tensors(self, prefix: str) -> Iterator[TensorSpec]:
        for slot, block in self.blocks.items():
            for tensor in self._own_tensors(slot):
                yield tensor.under(f"{prefix}.{slot}")
            if experts := block.experts():
                of_one = self._with_adapters(experts.tensors)
                for number in range(experts.total):
                    place = f"{prefix}.{slot}.{experts.prefix}.{number}"
                    yield from (tensor.under(place) for tensor in of_one)


@dataclass(frozen=True, eq=False)
class Description:
    """The whole model: a tied weight once, and no rows of vocabulary padding."""

    hidden_size: int
    vocab_size: int
    before_layers: tuple[TensorSpec, ...]
    layers: tuple[Layer, ...]
    after_layers: tuple[TensorSpec, ...]
    lora: LoraOptions | None
    # Those of multi-token prediction. They follow the final norm, and run in training alone.
    mtp_layers: tuple[Layer, ...] = ()
    # It makes handovers of the tokens and their embedding. Its tensors are in `before_layers`.
    after_embedding: Block | None = None
    # As `model.width_multiplier`.
    width_multiplier: float = 1.0

    @cached_property
    def handovers(self) -> list[tuple[Handover, ...]]:
        """Those that are under way before each layer, and after the last."""
        under_way: list[tuple[Handover, ...]] = [()]
        for layer in reversed(self.layers):
            needed = under_way[0]
            for block in reversed(list(layer.blocks.values())):
                passing = (each for each in needed if each not in block.offers())
                needed = tuple(dict.fromkeys((*block.takes(), *passing)))
            under_way.insert(0, needed)
        at_start = self.after_embedding.offers() if self.after_embedding else ()
        missing = [each for each in under_way[0] if each not in at_start]
        for block in (block for layer in self.mtp_layers for block in layer.blocks.values()):
            missing += block.takes()
        if missing:
            raise UserError(
                f"model: a layer needs the {missing[0].name}, which no earlier layer provides"
            )
        return under_way

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """All of them by global name, in the order that a token meets them."""
        inside, ahead = _tensors_of(self.layers, LAYERS), _tensors_of(self.mtp_layers, MTP_LAYERS)
        ordered = (*self.before_layers, *inside, *self.after_layers, *ahead)
        return {each.name: at_width(each, self.width_multiplier) for each in ordered}

    @cached_property
    def base_tensors(self) -> dict[str, TensorSpec]:
        """Without LoRA's adapters."""
        return {name: each for name, each in self.tensors.items() if each.role is not Role.ADAPTER}

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return (*self.layers, *self.mtp_layers)

    @property
    def embedding(self) -> TensorSpec:
        return self.before_layers[0]

    @property
    def is_tied(self) -> bool:
        return self.embedding.is_tied_output

    @property
    def output(self) -> TensorSpec:
        """The weight of the output layer, which may be the embedding."""
        return self.embedding if self.is_tied else self.after_layers[-1]

    def repeated_tensors(self) -> Iterator[Repeated]:
        yield from map(Repeated, (*self.before_layers, *self.after_layers))
        for layer, times in Counter(self.all_layers).items():
            for each in layer.repeated_tensors:
                yield each._replace(total=times * each.total, active=times * each.active)

    def blocks(self) -> Iterator[Block]:
        """Each block of each distinct layer."""
        return (
            block for layer in dict.fromkeys(self.all_layers) for block in layer.blocks.values()
        )


def _tensors_of(layers: Iterable[Layer], prefix: str) -> Iterator[TensorSpec]:
    for number, layer in enumerate(layers):
        yield from layer.tensors(f"{prefix}.{number}")
