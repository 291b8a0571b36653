"""A checkpoint's tensors: boxes of full tensors, by global name, in safetensors files.

The files are torch.distributed.checkpoint's sharded safetensors, and its HuggingFaceStorageReader
reads them. Its writer keeps one box a name in a rank's file, and a rank here can hold several
(SwiGLU's halves, the ragged ends of an optimizer shard), so box K of each name goes to file K.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from launcher.parameters import Piece
from launcher.store.files import checksum, flush_to_disk
from launcher.store.manifest import DamagedCheckpointError, Manifest

SHARDING_KEY = "DCP_SHARDING_INFO"


def write_pieces(
    folder: Path, rank: int, pieces: Mapping[str, Sequence[Piece]]
) -> dict[str, dict[str, Any]]:
    """Write and flush one rank's share. Returns the manifest's entries for its files."""
    files = {}
    for part in range(max(map(len, pieces.values()), default=0)):
        chosen = {key: boxes[part] for key, boxes in pieces.items() if part < len(boxes)}
        offsets = {key: {"saved_offsets": piece.offsets} for key, piece in chosen.items()}
        path = folder / f"rank_{rank:05}_part_{part}.safetensors"
        save_file(
            {key: piece.values.detach().cpu().contiguous() for key, piece in chosen.items()},
            path,
            metadata={SHARDING_KEY: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"},
        )
        # safetensors makes its files private, whatever the umask.
        path.chmod(folder.stat().st_mode & 0o666)
        flush_to_disk(path)
        files[path.name] = {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}
    return files


class _StoredBox(NamedTuple):
    file: Any
    offsets: Sequence[int]


class StoredTensor:
    """A full tensor on disk. Indexing it with a box reads that box alone."""

    def __init__(self, key: str, shape: Sequence[int], boxes: Sequence[_StoredBox]) -> None:
        self.key, self.shape, self._boxes = key, tuple(shape), boxes

    def __getitem__(self, wanted: tuple[slice, ...]) -> Tensor:
        result = torch.empty([part.stop - part.start for part in wanted], dtype=torch.float32)
        filled = 0
        for file, offsets in self._boxes:
            stored = file.get_slice(self.key)
            overlap = [
                (max(part.start, offset), min(part.stop, offset + size))
                for part, offset, size in zip(wanted, offsets, stored.get_shape(), strict=True)
            ]
            if all(first < end for first, end in overlap):
                values = stored[_shifted(overlap, offsets) or ...]
                result[_shifted(overlap, [part.start for part in wanted])] = values
                filled += values.numel()
        if filled != result.numel():
            raise DamagedCheckpointError(f"the checkpoint holds only a part of {self.key}")
        return result


def _shifted(ranges: Sequence[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(ranges, origin, strict=True))


class CheckpointReader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._boxes: dict[str, list[_StoredBox]] = defaultdict(list)
        for name in manifest.files:
            file = safe_open(folder / name, framework="pt")
            for key, placing in json.loads(file.metadata()[SHARDING_KEY]).items():
                self._boxes[key].append(_StoredBox(file, placing["saved_offsets"]))

    def __contains__(self, key: str) -> bool:
        return key in self.manifest.shapes

    def open(self, key: str) -> StoredTensor:
        return StoredTensor(key, self.manifest.shapes[key], self._boxes[key])

    def read(self, key: str) -> Tensor:
        tensor = self.open(key)
        return tensor[tuple(slice(0, size) for size in tensor.shape)]
