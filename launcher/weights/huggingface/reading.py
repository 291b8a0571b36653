"""Reads a model's safetensors by our names. Never a pickle, never the model's own code.

Fetching the files and checking their headers needs no torch.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from launcher.errors import UserError, first_few
from launcher.families.config_json import read_shape
from launcher.families.description import EMBEDDING, OUTPUT, Description
from launcher.families.registry import choose_family, family_named
from launcher.families.stored import place_in_stack
from launcher.families.tensors import TensorSpec
from launcher.files.hub import model_folder, read_json
from launcher.options.model import ModelOptions

if TYPE_CHECKING:
    from torch import Tensor

KEY = "model.path"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class SafetensorsEntry:
    """A tensor in a safetensors file, known from the file's header."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    # Where it lies inside a tensor that stacks all experts.
    part: tuple[int | slice, ...] = ()

    def read(self) -> Tensor:
        # Opened each time: a file that stays mapped would count in full as this rank's memory.
        with safe_open(self.file, framework="pt") as file:
            return file.get_slice(self.key)[self.part] if self.part else file.get_tensor(self.key)


class HuggingFaceWeights:
    """The tensors of `model.path` by our global names.

    Names, shapes and types of all of them are checked at once, from the files' headers alone.
    """

    def __init__(self, model: ModelOptions, description: Description) -> None:
        self._path = path = str(model.path)
        family = choose_family(model) if model.family is None else family_named(model.family)
        self.vocab_size = description.vocab_size
        # A run may have more rows than its base. With a shape given, config.json is not needed.
        with suppress(UserError):
            self.vocab_size = min(self.vocab_size, read_shape(path)["vocab_size"])
        self.names = {
            name: family.stored_as(each.with_vocabulary(self.vocab_size))
            for name, each in description.tensors.items()
        }
        expected = {
            theirs: shape for each in self.names.values() for theirs, shape in each.shapes().items()
        }
        stacks = {place[0] for place in map(place_in_stack, expected) if place}
        self._stored = stored = {
            family.prefix + key if family.prefix + key in expected else key: entry
            for key, entry in _unstack_experts(_read_headers(weight_files(path)), stacks).items()
            if not key.endswith(family.ignored_names)
        }
        # A tied weight may be stored under either name, or under both.
        (embedding,), self._tied_copy = self.names[EMBEDDING].names, None
        if description.is_tied:
            (output,) = family.stored_as(replace(description.embedding, name=OUTPUT)).names
            self._tied_copy = stored.pop(output, None)
        if self._tied_copy and embedding not in stored:
            stored[embedding], self._tied_copy = self._tied_copy, None
        _check_headers(path, stored, expected)

    def read(self, tensor: TensorSpec) -> Tensor:
        stored_as = self.names.get(tensor.name)
        if stored_as is None or stored_as.tensor.shape != tensor.shape:
            raise UserError(
                f"{KEY}: {self._path} has nothing for the parameter {tensor.name} of shape "
                f"{list(tensor.shape)}"
            )
        values = stored_as.join([self._stored[key].read() for key in stored_as.names])
        copy = self._tied_copy
        if tensor.name == EMBEDDING and copy and not values.equal(copy.read()):
            raise UserError(
                f"{KEY}: {self._path} sets tie_word_embeddings, but its {copy.key} differs from "
                f"{stored_as.names[0]}. Set it to false in config.json"
            )
        return values


def weight_files(path_or_id: str) -> list[Path]:
    """The model's safetensors files, fetched if need be. Other copies of the weights are not."""
    either = [SINGLE_FILE, INDEX_FILE]
    folder = model_folder(
        path_or_id, KEY, either, lambda cached: any((cached / name).exists() for name in either)
    )
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        if constants.HF_HUB_OFFLINE and not Path(path_or_id).is_dir():
            raise UserError(
                f"{KEY}: the cache has no safetensors of {path_or_id}, and HF_HUB_OFFLINE is set"
            )
        raise UserError(
            f"{KEY}: {path_or_id} has no {SINGLE_FILE} or {INDEX_FILE}. Pickled weights "
            "(.bin, .pt) are never read: if you trust them, load and save them with transformers"
        )
    weight_map = read_json(folder / INDEX_FILE, KEY).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in weight_map.values()
    ):
        raise UserError(f"{KEY}: weight_map in {folder / INDEX_FILE} must name files of its folder")
    names = sorted(set(weight_map.values()))
    folder = model_folder(path_or_id, KEY, names)
    return [folder / name for name in names]


def _read_headers(files: list[Path]) -> dict[str, SafetensorsEntry]:
    stored: dict[str, SafetensorsEntry] = {}
    for path in files:
        try:
            with safe_open(path, framework="numpy") as file:
                headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                for key, header in headers.items():
                    if key in stored:
                        raise UserError(f"{KEY}: {key} is in both {stored[key].file} and {path}")
                    shape = tuple(header.get_shape())
                    stored[key] = SafetensorsEntry(path, key, shape, header.get_dtype())
        except (OSError, SafetensorError) as error:
            raise UserError(f"{KEY}: {path} is missing, cut or damaged: {error}") from error
    return stored


def _unstack_experts(
    stored: dict[str, SafetensorsEntry], stacks: Collection[str]
) -> dict[str, SafetensorsEntry]:
    """transformers 5 can save all experts of a layer as one tensor. Name them one by one.

    `stacks` are those that the family itself stores so.
    """
    result = {}
    for key, tensor in stored.items():
        if key in stacks and tensor.shape:
            for expert in range(tensor.shape[0]):
                result[f"{key}[{expert}]"] = replace(tensor, shape=tensor.shape[1:], part=(expert,))
            continue
        experts, _, last = key.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
        if not parts or len(tensor.shape) != 3 or tensor.shape[1] % len(parts):
            result[key] = tensor
            continue
        rows = tensor.shape[1] // len(parts)
        for expert in range(tensor.shape[0]):
            for index, part in enumerate(parts):
                result[f"{experts}.{expert}.{part}.weight"] = replace(
                    tensor,
                    shape=(rows, tensor.shape[2]),
                    part=(expert, slice(index * rows, (index + 1) * rows)),
                )
    return result


def _check_headers(
    path: str, stored: dict[str, SafetensorsEntry], expected: dict[str, tuple[int, ...]]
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
