"""Reads a model's safetensors by our names. Never a pickle, never the model's own code.

Fetching the files and checking their headers needs no torch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from launcher.errors import UserError, first_few
from launcher.families.config_json import language_config, read_config, read_shape
from launcher.families.description import EMBEDDING, OUTPUT, Description
from launcher.families.quantisation import read_quantisation
from launcher.families.registry import choose_family, family_named
from launcher.families.stored import StoredAs, place_in_stack
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions
from launcher.weights.huggingface.applied_adapter import merged_adapter
from launcher.weights.huggingface.dequantising import dequantised
from launcher.weights.huggingface.entries import (
    FLOAT_TYPES,
    KEY,
    StoredTensor,
    model_files,
    read_headers,
)
from launcher.weights.huggingface.naming import Naming, mtp_depth

if TYPE_CHECKING:
    from torch import Tensor


class PretrainedWeights(Protocol):
    """The tensors of `model.path` by the names of the model's description."""

    vocab_size: int

    @property
    def names(self) -> Collection[str]: ...

    def read(self, tensor: TensorSpec) -> Tensor: ...


def open_pretrained(model: ModelOptions, description: Description) -> PretrainedWeights:
    if not model.is_on_transformers:
        return HuggingFaceWeights(model, description)
    from launcher.weights.huggingface.transformers_layers import ConvertedWeights

    return ConvertedWeights(model, description)


class HuggingFaceWeights:
    """The tensors of `model.path` by our global names.

    Names, shapes and types of all of them are checked at once, from the files' headers alone.
    """

    def __init__(self, model: ModelOptions, description: Description) -> None:
        self.path = path = str(model.path)
        family = choose_family(model) if model.family is None else family_named(model.family)
        self.vocab_size, quantisation = description.vocab_size, None
        # With a shape given, config.json is not needed.
        with suppress(UserError):
            quantisation = read_quantisation(language_config(read_config(path)))
            # A run may have more rows than its base.
            self.vocab_size = min(self.vocab_size, read_shape(path)["vocab_size"])
        files, adapter_file = model_files(model)
        stored = dequantised(read_headers(files), quantisation)
        stored = {key: each for key, each in stored.items() if not family.ignores(key, model)}
        self.naming = naming = Naming.of_files(family, model, stored)

        # The keys of each layer of multi-token prediction. Those that the files lack start anew.
        self.mtp_layers = naming.mtp_layers_in(stored)
        used_layers = min(len(self.mtp_layers), naming.held_mtp_layers)
        self.names = {
            name: naming.stored_as(each.with_vocabulary(self.vocab_size))
            for name, each in description.base_tensors.items()
            if (depth := mtp_depth(name)) is None or depth < used_layers
        }
        for key in (key for depth in range(used_layers) for key in naming.mtp_copies(depth)):
            stored.pop(key, None)
        # What the run has no use for, and an export takes over.
        self.unused_mtp = {
            key: stored.pop(key) for keys in self.mtp_layers[used_layers:] for key in keys
        }
        untrained = family.wrapper.untrained if family.wrapper else ()
        self.vision = {key: stored.pop(key) for key in list(stored) if key.startswith(untrained)}

        expected = _stored_shapes(self.names.values())
        self._stored = stored = {
            family.prefix + key if family.prefix + key in expected else key: entry
            for key, entry in stored.items()
        }
        # A tied weight may be stored under either name, or under both.
        (embedding,), self._tied_copy = self.names[EMBEDDING].names, None
        if description.is_tied:
            (self._output,) = naming.stored_as(replace(description.embedding, name=OUTPUT)).names
            self._tied_copy = stored.pop(self._output, None)
        if self._tied_copy and embedding not in stored:
            stored[embedding], self._tied_copy = self._tied_copy, None
        carried = self.unused_mtp | self.vision
        shapes = {key: entry.shape for key, entry in carried.items()}
        _check_headers(path, stored | carried, expected | shapes)
        tensors = (each.tensor for each in self.names.values())
        self.adapter = merged_adapter(adapter_file, model, tensors, naming)

    def read(self, tensor: TensorSpec) -> Tensor:
        stored_as = self.names.get(tensor.name)
        if stored_as is None or stored_as.tensor.shape != tensor.shape:
            raise UserError(
                f"{KEY}: {self.path} has nothing for the parameter {tensor.name} of shape "
                f"{list(tensor.shape)}"
            )
        values = stored_as.join([self._read_stored(key) for key in stored_as.names])
        copy = self._tied_copy
        if tensor.name == EMBEDDING and copy and not values.equal(copy.read()):
            raise UserError(
                f"{KEY}: {self.path} sets tie_word_embeddings, but its {self._output} differs from "
                f"{stored_as.names[0]}. Set it to false in config.json"
            )
        return values if self.adapter is None else self.adapter.applied_to(tensor, values)

    def _read_stored(self, name: str) -> Tensor:
        key, expert = place_in_stack(name) or (name, None)
        return self._stored[key].read(expert)


def _stored_shapes(tensors: Iterable[StoredAs]) -> dict[str, tuple[int, ...]]:
    """The experts of a stack come in their order, so the last one gives its height."""
    shapes = {}
    for name, shape in (item for each in tensors for item in each.shapes().items()):
        key, expert = place_in_stack(name) or (name, None)
        shapes[key] = shape if expert is None else (expert + 1, *shape)
    return shapes


def _check_headers(
    path: str, stored: dict[str, StoredTensor], expected: dict[str, tuple[int, ...]]
) -> None:
    shared = {key: stored[key] for key in expected if key in stored}
    problems = {
        "lacks": [key for key in expected if key not in stored],
        "has tensors that the model has no place for:": [
            key for key in stored if key not in expected
        ],
        "has tensors of the wrong shape:": [
            f"{key} is {list(tensor.shape)}, not {list(expected[key])}"
            for key, tensor in shared.items()
            if tensor.shape != expected[key]
        ],
        "has quantised tensors:": [
            f"{key} is {tensor.dtype}"
            for key, tensor in shared.items()
            if tensor.dtype not in FLOAT_TYPES
        ],
    }
    lines = [f"{KEY}: {path} {what} {first_few(keys)}" for what, keys in problems.items() if keys]
    if lines:
        raise UserError("\n".join(lines))
