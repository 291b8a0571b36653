"""Reads a model's safetensors by our names. Never a pickle, never the model's own code.

Fetching the files and checking their headers needs no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open

from launcher.errors import UserError
from launcher.files.hub import model_folder, read_json
from launcher.options.model import ModelOptions
from launcher.shapes import parameter_shapes
from launcher.weights.huggingface.mapping import EMBEDDING, OUTPUT, Mapping

if TYPE_CHECKING:
    from torch import Tensor

KEY = "model.path"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class SafetensorsEntry:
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


def open_weights(model: ModelOptions) -> Callable[[str, Sequence[int]], Tensor]:
    """A function from our global name and full shape to that tensor of `model.path`.

    Names, shapes and types of all tensors are checked here, from the files' headers alone.
    """
    assert model.path is not None
    mapping, shapes = Mapping(model), parameter_shapes(model)
    expected = {
        theirs: their_shape
        for name, shape in shapes.items()
        for theirs, their_shape in mapping.their_shapes(name, shape).items()
    }
    stored = {
        mapping.table.prefix + key if mapping.table.prefix + key in expected else key: tensor
        for key, tensor in _unstack_experts(_read_headers(weight_files(model.path))).items()
        if not key.endswith(mapping.table.buffers)
    }
    # A tied weight may be stored under either name, or under both.
    (embedding,), (output,) = mapping.their_names(EMBEDDING), mapping.their_names(OUTPUT)
    tied_copy = stored.pop(output, None) if model.tie_embeddings else None
    if tied_copy and embedding not in stored:
        stored[embedding], tied_copy = tied_copy, None
    _check_headers(model.path, stored, expected)

    def read(name: str, shape: Sequence[int]) -> Tensor:
        if tuple(shape) != shapes.get(name):
            raise UserError(
                f"{KEY}: {model.path} has nothing for the parameter {name} of shape {list(shape)}"
            )
        tensor = mapping.join(name, [stored[key].read() for key in mapping.their_names(name)])
        if name == EMBEDDING and tied_copy and not tensor.equal(tied_copy.read()):
            raise UserError(
                f"{KEY}: {model.path} sets tie_word_embeddings, but its {output} differs from "
                f"{embedding}. Set it to false in config.json"
            )
        return tensor

    return read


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


def _unstack_experts(stored: dict[str, SafetensorsEntry]) -> dict[str, SafetensorsEntry]:
    """transformers 5 can save all experts of a layer as one tensor. Name them one by one."""
    result = {}
    for key, tensor in stored.items():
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


def first_few(items: Iterable[str]) -> str:
    items = list(items)
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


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
