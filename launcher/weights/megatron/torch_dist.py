"""Megatron's `torch_dist` format: whole tensors, stored as boxes in ranges of shared files."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.errors import UserError
from launcher.files.megatron_folder import METADATA_NAME
from launcher.weights.megatron.archive import Archive, regular_size
from launcher.weights.megatron.names import LAYER, LayerNumbers, is_weight, our_name
from launcher.weights.megatron.pickles import blaming, counts, entries, printable, read_pickle
from launcher.weights.megatron.saved import Shards, arguments_in, iteration_in, no_ema, not_floats

COMMON_FILE, COMMON_KEY = "common.pt", "common_state/"
_OTHER_STATE = re.compile(r"(chained_[0-9]+\.)?optimizer|(rng|common|rerun)_state")
# More would be no stack of layers or experts that a rank ever held.
MOST_STACKED = 100_000


class _Range(NamedTuple):
    path: Path
    start: int
    size: int


class _Box(NamedTuple):
    place: _Range
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class _BoxedTensor:
    """One layer's and expert's tensor. `index` is where it lies in its key's stack."""

    key: str
    index: tuple[int, ...]
    shape: tuple[int, ...]
    boxes: list[_Box]

    def read(self) -> Tensor:
        # Boxes that overlap would leave a gap, which then shows.
        whole, stacked = torch.full(self.shape, torch.nan), len(self.index)
        for place, offsets, sizes in self.boxes:
            archive = Archive(*place)
            with blaming(place.path):
                if (saved := archive.tensor(archive.content)) is None:
                    raise not_floats(place.path, self.key)
                saved = saved.reshaped(sizes)
            for position, first in zip(self.index, offsets, strict=False):
                saved = saved.at(position - first)
            spans = zip(offsets[stacked:], sizes[stacked:], strict=True)
            whole[tuple(slice(first, first + size) for first, size in spans)] = saved.read()
        return whole


class DistributedCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, self._index_path = folder, folder / METADATA_NAME
        with blaming(self._index_path):
            regular_size(self._index_path)
            index = entries(read_pickle(self._index_path.read_bytes()))
            self._described = entries(index["state_dict_metadata"])
            self._ranges = dict(self._checked_ranges(entries(index["storage_data"])))
            common = [
                place for (key, _), place in self._ranges.items() if key.startswith(COMMON_KEY)
            ]
        archive = Archive(*common[0]) if common else Archive(folder / COMMON_FILE)
        with blaming(archive.path):
            content = entries(archive.content[0] if common else archive.content)
            self.arguments, self.iteration = arguments_in(content), iteration_in(content)

    def _checked_ranges(self, storage: dict[Any, Any]) -> Iterator[tuple[tuple[str, Any], _Range]]:
        @cache
        def file_named(name: str) -> tuple[Path, int]:
            if not re.fullmatch(r"[A-Za-z0-9_]{1,99}\.distcp", name):
                raise ValueError(f"it names the file {name}")
            with blaming(path := self.folder / name):
                return path, regular_size(path)

        for key_record, place_record in storage.items():
            key, place = entries(key_record), entries(place_record)
            path, file_size = file_named(place["relative_path"])
            start, size = counts((place["offset"], place["length"]))
            if start + size > file_size:
                raise UserError(
                    f"{path} is cut: it has {file_size} of {start + size} bytes or more."
                )
            if not isinstance(key["fqn"], str):
                raise TypeError("a tensor has no name")
            offsets = None if key.get("offset") is None else counts(key["offset"])
            yield (key["fqn"], offsets), _Range(path, start, size)

    def shards(self, weights: str, num_experts: int) -> Shards:
        if weights == "ema":
            raise no_ema(self.folder)
        with blaming(self._index_path):
            keys = [
                key for key in self._described if is_weight(key) and not _OTHER_STATE.match(key)
            ]
            tensors = {name: tensor for key in keys for name, tensor in self._unstacked(key)}
        names = LayerNumbers().global_names(tensors)
        return {names[name]: [tensor] for name, tensor in tensors.items()}

    def _unstacked(self, key: str) -> Iterator[tuple[str, _BoxedTensor]]:
        """Alike layers are stacked, and so are a layer's experts."""
        described = entries(self._described[key])
        if "chunks" not in described:
            raise not_floats(self._index_path, key)
        name, shape = our_name(key), counts(described["size"])
        has_layers = name.startswith("decoder.layers.") and not LAYER.fullmatch(name)
        has_experts = ".experts.experts." in name
        stacked = has_layers + has_experts
        boxes = defaultdict(list)
        for box in self._boxes(key, shape, described["chunks"]):
            spans = zip(box.offsets[:stacked], box.sizes, strict=False)
            if math.prod(box.sizes[:stacked]) > MOST_STACKED:
                raise ValueError("a stack is too high")
            for index in product(*(range(first, first + size) for first, size in spans)):
                boxes[index].append(box)
        for index, own in boxes.items():
            if sum(math.prod(box.sizes[stacked:]) for box in own) != math.prod(shape[stacked:]):
                raise UserError(f"{self.folder} holds only a part of {printable(key)}.")
            own_name = name.replace(".layers.", f".layers.{index[0]}.", 1) if has_layers else name
            if has_experts:
                own_name = own_name.replace(".experts.experts.", f".experts.{index[-1]}.")
            yield own_name, _BoxedTensor(key, index, shape[stacked:], own)

    def _boxes(self, key: str, shape: tuple[int, ...], chunks: list[Any]) -> Iterator[_Box]:
        for chunk in map(entries, chunks):
            offsets, sizes = counts(chunk["offsets"]), counts(chunk["sizes"])
            if 0 in sizes:
                continue
            place = self._ranges[key, offsets]
            spans = zip(offsets, sizes, shape, strict=True)
            if (
                any(first + size > end for first, size, end in spans)
                or math.prod(sizes) > place.size
            ):
                raise ValueError(f"a box of {key} lies outside it, or outside its file")
            yield _Box(place, offsets, sizes)
