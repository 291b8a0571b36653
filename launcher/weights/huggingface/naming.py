"""The names of a model's tensors in one set of files: the family's, as those files vary them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Self

from launcher.families.description import LAYERS, MTP_LAYERS, OUTPUT
from launcher.families.family import Family
from launcher.families.stored import StoredAs
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.entries import StoredTensor

# What stands for a family's `prefix` in a wrapper: in transformers' modules, and in older files.
WRAPPED_PREFIX = "model.language_model."
OLDER_WRAPPED_PREFIXES = ("language_model.model.", "language_model.")
OLDER_HEAD_PREFIX = "language_model."
PEFT_PREFIX = "base_model.model."
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|down_proj|w1|w2)\.weight")
STACKS = {
    "gate_proj": "gate_up_proj",
    "down_proj": "down_proj",
    "w1": "gate_up_proj",
    "w2": "down_proj",
}


def mtp_depth(name: str) -> int | None:
    """Which layer of multi-token prediction one of our tensors is in, if any."""
    match = re.match(rf"{MTP_LAYERS}\.(\d+)\.", name)
    return None if match is None else int(match[1])


def _place_if_stacked(stored: StoredAs) -> tuple[str, str] | None:
    """The tensor in which transformers 5 would hold this expert's matrix, and the index there."""
    expert = EXPERT.fullmatch(stored.names[0])
    return None if expert is None else (f"{expert[1]}.{STACKS[expert[3]]}", expert[2])


@dataclass(frozen=True)
class Naming:
    """Without further arguments, the names of the family's language model on its own."""

    family: Family
    model: ModelOptions
    # Replaces the family's `prefix`.
    body_prefix: str | None = None
    head_prefix: str = ""
    # The tensors that hold all experts of a layer, which the family names one by one.
    stacks: frozenset[str] = frozenset()
    # The shapes of those, if the family's files may hold them transposed.
    stack_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of_files(
        cls, family: Family, model: ModelOptions, keys: Mapping[str, StoredTensor]
    ) -> Self:
        stacks = frozenset(key for key in keys if key.rpartition(".")[2] in STACKS.values())
        shapes = {key: keys[key].shape for key in stacks if family.may_transpose_stacks}
        for body in (WRAPPED_PREFIX, *OLDER_WRAPPED_PREFIXES) if family.wrapper else ():
            if any(key.startswith(f"{body}layers.") for key in keys):
                is_older = body != WRAPPED_PREFIX and "lm_head.weight" not in keys
                return cls(
                    family, model, body, OLDER_HEAD_PREFIX if is_older else "", stacks, shapes
                )
        return cls(family, model, stacks=stacks)

    @property
    def held_mtp_layers(self) -> int:
        """How many of the model's layers of multi-token prediction the family has names for."""
        model, last = self.model, self.model.num_layers - 1
        # Ours are like the last layer. Theirs have full attention, and experts if any layer has.
        is_dense = model.moe is not None and last in model.moe.dense_layers
        if (names := self.family.mtp) is None or is_dense or model.layer_type(last) != "full":
            return 0
        return min(model.num_mtp_layers, names.most_layers or model.num_mtp_layers)

    def holds(self, tensor: TensorSpec) -> bool:
        return (depth := mtp_depth(tensor.name)) is None or depth < self.held_mtp_layers

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        if (depth := mtp_depth(tensor.name)) is not None:
            stored = self._in_mtp_layer(tensor, depth)
        else:
            stored = self.family.stored_as(tensor)
            stored = replace(stored, names=tuple(self._wrapped(n, tensor) for n in stored.names))
        if (place := _place_if_stacked(stored)) and place[0] in self.stacks:
            is_transposed = self.stack_shapes.get(place[0], tensor.shape)[-2:] != tensor.shape
            return replace(stored, names=(f"{place[0]}[{place[1]}]",), is_transposed=is_transposed)
        return stored

    def with_all_experts_stacked(self, tensors: Iterable[TensorSpec]) -> Self:
        places = (_place_if_stacked(self.stored_as(tensor)) for tensor in tensors)
        return replace(self, stacks=frozenset(place[0] for place in places if place))

    def _wrapped(self, name: str, tensor: TensorSpec) -> str:
        if tensor.name == OUTPUT or self.body_prefix is None:
            return self.head_prefix + name
        return self.body_prefix + name.removeprefix(self.family.prefix)

    def _in_mtp_layer(self, tensor: TensorSpec, depth: int) -> StoredAs:
        names = self.family.mtp
        assert names is not None
        inside = tensor.name.removeprefix(f"{MTP_LAYERS}.{depth}.")
        slot, _, attribute = inside.partition(".")
        if slot in names.slots:
            return StoredAs(tensor, (f"{self._at(depth, names.slots[slot])}.{attribute}",))
        usual = self.family.stored_as(replace(tensor, name=f"{LAYERS}.0.{inside}"))
        first, place = f"{self.family.layers_name}.0", self._at(depth, names.layer)
        moved = tuple(place + name.removeprefix(first) for name in usual.names)
        return replace(usual, tensor=tensor, names=moved)

    def _at(self, depth: int, name: str) -> str:
        return name.format(depth=depth, number=self.model.num_layers + depth)

    def mtp_copies(self, depth: int) -> Mapping[str, str]:
        """The names under which a layer repeats the embedding and the head, and ours for them."""
        copies = self.family.mtp.copies if self.family.mtp else {}
        return {self._at(depth, theirs): ours for ours, theirs in copies.items()}

    def mtp_layers_in(self, keys: Collection[str]) -> list[list[str]]:
        """The keys of each layer of multi-token prediction that the files hold."""
        if (names := self.family.mtp) is None:
            return []

        def keys_at(depth: int) -> list[str]:
            has_slots = names.most_layers is None or depth < names.most_layers
            places = (names.layer, *(names.slots.values() if has_slots else ()))
            starts = tuple(f"{self._at(depth, place)}." for place in places)
            # An ordinary layer that config.json does not count must not pass for one of these.
            projection = f"{self._at(depth, names.slots['eh_proj'])}.weight"
            if names.layer.startswith(self.family.layers_name) and projection not in keys:
                return []
            return [key for key in keys if key.startswith(starts)]

        return list(takewhile(bool, map(keys_at, count())))
