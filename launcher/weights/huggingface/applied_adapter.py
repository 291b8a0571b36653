"""A PEFT adapter, merged into a model's weights: `model.adapter`, or one that lies beside them.

Checking its settings and headers needs no torch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import UserError, first_few
from launcher.families.description import OUTPUT
from launcher.families.nf4 import is_quantisable, require_package
from launcher.families.registry import choose_family
from launcher.families.stored import StoredAs, place_in_stack
from launcher.families.tensors import Role, TensorSpec
from launcher.files.hub import read_json
from launcher.files.peft import ADAPTER_CONFIG, unlike_plain_lora, was_trained_on_nf4
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.entries import (
    KEY,
    SafetensorsEntry,
    read_headers,
)
from launcher.weights.huggingface.naming import PEFT_PREFIX, WRAPPED_PREFIX, Naming, mtp_depth

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Update:
    """What LoRA adds to one stored matrix, or to one expert's part of a stack."""

    down: SafetensorsEntry
    up: SafetensorsEntry
    scale: float
    expert: int
    experts: int

    @property
    def rank(self) -> int:
        return self.down.shape[0] // self.experts

    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B."""
        down = self.down.read().float().unflatten(0, (self.experts, -1))[self.expert]
        return down, self.up.read().float().unflatten(1, (-1, self.experts))[..., self.expert]

    def read(self) -> Tensor:
        """As [outputs, inputs]."""
        down, up = self.factors()
        return up @ down * self.scale


class AppliedAdapter:
    """Its changes to `tensors`, by the family's names or `more_namings`. All must find a place."""

    def __init__(
        self,
        file: Path,
        model: ModelOptions,
        tensors: Iterable[TensorSpec],
        key: str,
        more_namings: Sequence[Naming] = (),
    ) -> None:
        self._folder, self._key = file.parent, key
        self._experts = model.moe.num_experts if model.moe else 1
        self._settings = read_json(file.with_name(ADAPTER_CONFIG), key)
        if reason := unlike_plain_lora(self._settings):
            raise self._refusal(reason)
        tensors = [each for each in tensors if mtp_depth(each.name) is None]
        namings, stored = [*_namings(model, tensors), *more_namings], read_headers([file], key)
        self._entries = {key.removeprefix(PEFT_PREFIX): entry for key, entry in stored.items()}
        self._unused = set(stored)
        self._wholes: dict[str, tuple[StoredAs, Mapping[str, SafetensorsEntry]]] = {}
        self._updates: dict[str, tuple[StoredAs, Mapping[str, Update]]] = {}
        for tensor in tensors:
            for naming in namings:
                for name in (tensor.name, OUTPUT) if tensor.is_tied_output else (tensor.name,):
                    stored_as = naming.stored_as(replace(tensor, name=name))
                    renamed = tuple(map(naming.family.renamed, stored_as.names))
                    self._find(stored_as)
                    self._find(replace(stored_as, names=renamed))
            if tensor.is_tied_output and OUTPUT in self._updates:
                raise self._refusal("it adapts an output layer that is tied to the embedding")
            # Of other modules, such as a Conv1D, the shape does not say which side is the input.
            is_linear = tensor.lora_target or tensor.role is Role.OUTPUT
            if model.is_on_transformers and tensor.name in self._updates and not is_linear:
                raise self._refusal(f"it adapts {tensor.name}, which is no nn.Linear of a layer")
        if self._unused:
            raise self._refusal(f"the model has no place for {first_few(sorted(self._unused))}")

    def applied_to(self, tensor: TensorSpec, values: Tensor) -> Tensor:
        merged = self._merged(tensor.name, values)
        if tensor.is_tied_output and not merged.equal(self._merged(OUTPUT, values)):
            raise self._refusal("it unties the output layer from the embedding")
        return merged

    def _merged(self, name: str, values: Tensor) -> Tensor:
        values = values.float()
        if name in self._wholes:
            stored_as, wholes = self._wholes[name]
            pieces = zip(stored_as.names, stored_as.split(values), strict=True)
            values = stored_as.join(
                [wholes[key].read().float() if key in wholes else piece for key, piece in pieces]
            )
        if name in self._updates:
            stored_as, updates = self._updates[name]
            pieces = zip(stored_as.names, stored_as.split(values), strict=True)
            values = stored_as.join(
                [piece + updates[key].read() if key in updates else piece for key, piece in pieces]
            )
        return values

    def _find(self, stored_as: StoredAs) -> None:
        name, shapes = stored_as.tensor.name, stored_as.shapes()
        wholes = {key: whole for key in shapes if (whole := self._whole(key, shapes[key]))}
        # The factors are those of [outputs, inputs], however the weight is stored.
        untransposed = replace(stored_as, is_transposed=False)
        updates = {
            key: update
            for key, shape in untransposed.shapes().items()
            if len(shape) == 2 and (update := self._update(key, *shape))
        }
        if wholes:
            self._wholes.setdefault(name, (stored_as, wholes))
        if updates:
            self._updates.setdefault(name, (untransposed, updates))

    def _whole(self, key: str, shape: tuple[int, ...]) -> SafetensorsEntry | None:
        """A tensor of `modules_to_save`, a trained bias or a saved embedding."""
        module, _, attribute = key.rpartition(".")
        names = (key, f"{module}.base_layer.{attribute}")
        found = [self._take(name, shape) for name in names if name in self._entries]
        return found[0] if found else None

    def _update(self, key: str, rows: int, columns: int) -> Update | None:
        target = module = key.removesuffix(".weight")
        expert, experts = 0, 1
        if place := place_in_stack(key):
            (target, expert), experts = place, self._experts
            if (wrapper := self._wrapper_of(target)) is None:
                return None
            module = wrapper
        down, up = (f"{module}.lora_{factor}.weight" for factor in "AB")
        if down not in self._entries or up not in self._entries:
            return None
        rank = self._setting("r", "rank", target)
        alpha = self._setting("lora_alpha", "alpha", target)
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        width = int(rank) * experts
        factors = self._take(down, (width, columns)), self._take(up, (rows, width))
        return Update(*factors, scale, expert, experts)

    def _wrapper_of(self, stack: str) -> str | None:
        """PEFT wraps the experts once for each adapted stack. That of gate and up is innermost."""
        module, _, name = stack.rpartition(".")
        if f"{module}.base_layer.lora_A.weight" in self._entries:
            return f"{module}.base_layer" if name == "gate_up_proj" else module
        targets = self._settings.get("target_parameters") or ()
        return module if any(f".{stack}".endswith(f".{each}") for each in targets) else None

    def _setting(self, name: str, pattern_name: str, target: str) -> float:
        """The first of its patterns that matches wins over its plain value."""
        patterns = self._settings.get(f"{pattern_name}_pattern") or {}
        try:
            matches = (
                patterns[each] for each in patterns if re.match(rf"(.*\.)?({each})$", target)
            )
            value = next(matches, self._settings.get(name, 8))
        except (re.error, TypeError):
            raise self._refusal(f"its {pattern_name}_pattern is no map of patterns") from None
        if type(value) not in (int, float) or value <= 0:
            raise self._refusal(f"its {name} is {value!r}")
        return float(value)

    def _take(self, name: str, shape: tuple[int, ...]) -> SafetensorsEntry:
        entry = self._entries[name]
        if entry.shape != shape:
            raise self._refusal(f"its {name} is {list(entry.shape)}, not {list(shape)}")
        self._unused.discard(entry.key)
        return entry

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"{self._key}: the adapter in {self._folder} can't be applied, as {reason}. "
            f"{self._advice()}"
        )

    def _advice(self) -> str:
        without = ". For the weights without it, add model.apply_adapter=false"
        return "Merge it with PEFT first" + without * (self._key == KEY)


def _namings(model: ModelOptions, tensors: list[TensorSpec]) -> list[Naming]:
    """It has the names of the modules, which depend on transformers' class and release."""
    family = choose_family(model)
    prefixes = (None, WRAPPED_PREFIX) if family.wrapper else (None,)
    namings = [Naming(family, model, prefix) for prefix in prefixes]
    return [*namings, *(each.with_all_experts_stacked(tensors) for each in namings)]


class AdapterOnNf4(AppliedAdapter):
    """It is merged into the base as its run held that."""

    def __init__(self, file: Path, model: ModelOptions, *arguments: Any) -> None:
        super().__init__(file, model, *arguments)
        require_package("nf4")
        if model.is_on_transformers:
            raise self._refusal("it was trained on an nf4 base, which needs the built-in layers")
        self._is_unbiased = model.rounding == "unbiased"

    def applied_to(self, tensor: TensorSpec, values: Tensor) -> Tensor:
        from launcher.weights.nf4 import keeping_small_changes, through_nf4

        if is_quantisable(tensor):
            values = keeping_small_changes(values, tensor.name) if self._is_unbiased else values
            values = through_nf4(values)
        return super().applied_to(tensor, values)


def merged_adapter(
    file: Path | None, model: ModelOptions, tensors: Iterable[TensorSpec], *namings: Naming
) -> AppliedAdapter | None:
    """That of `model_files`."""
    if file is None:
        return None
    key = "model.adapter" if model.adapter else KEY
    kind = AdapterOnNf4 if was_trained_on_nf4(file, key) else AppliedAdapter
    return kind(file, model, tensors, key, namings)
