"""A checkpoint's tensors: boxes of full tensors, by global name, in safetensors files.

The files are torch.distributed.checkpoint's sharded safetensors, and its HuggingFaceStorageReader
reads them. Its writer keeps one box a name in a rank's file, and a rank here can hold several
(SwiGLU's halves, the ragged ends of an optimizer shard), so they go to different files.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from launcher.engine.parameters import Box
from launcher.files.atomic import checksum, flush_to_disk
from launcher.files.manifest import DamagedCheckpointError, Manifest

SHARDING_KEY = "DCP_SHARDING_INFO"
# A file's tensors are on the host together, so this bounds the memory of a save.
MOST_FILE_BYTES = 1 << 30


def write_pieces(
    folder: Path, rank: int, pieces: Mapping[str, Sequence[Box]]
) -> dict[str, dict[str, Any]]:
    """Write and flush one rank's share. Returns the manifest's entries for its files."""
    files = {}
    for part, chosen in enumerate(_fill_files(pieces)):
        offsets = {key: {"saved_offsets": piece.offsets} for key, piece in chosen.items()}
        path = folder / f"rank_{rank:05}_part_{part}.safetensors"
        save_file(
            {key: piece.values.detach().contiguous().cpu() for key, piece in chosen.items()},
            path,
            metadata={SHARDING_KEY: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"},
        )
        # safetensors makes its files private, whatever the umask.
        path.chmod(folder.stat().st_mode & 0o666)
        flush_to_disk(path)
        files[path.name] = {"bytes": path.stat().st_size, "xxh3_128": checksum(path)}
    return files


def writer_of(file_name: str) -> int:
    """The rank that wrote the file."""
    return int(file_name.split("_")[1])


def _fill_files(pieces: Mapping[str, Sequence[Box]]) -> list[dict[str, Box]]:
    files: list[dict[str, Box]] = []
    sizes: list[int] = []
    for key, boxes in pieces.items():
        for piece in (part for box in boxes for part in _cut_to_fit(box)):
            room = MOST_FILE_BYTES - piece.values.nbytes
            fitting = (n for n, file in enumerate(files) if key not in file and sizes[n] <= room)
            if (number := next(fitting, len(files))) == len(files):
                files.append({})
                sizes.append(0)
            files[number][key] = piece
            sizes[number] += piece.values.nbytes
    return files


def _cut_to_fit(piece: Box) -> Iterator[Box]:
    values = piece.values
    if values.nbytes <= MOST_FILE_BYTES:
        yield piece
        return
    rows = max(1, MOST_FILE_BYTES // values[0].nbytes)
    for first in range(0, len(values), rows):
        yield Box((piece.offsets[0] + first, *piece.offsets[1:]), values[first : first + rows])


class StoredBox(NamedTuple):
    """Where one box of a tensor lies: in which file, and at which offsets of the full tensor."""

    key: str
    file_name: str
    offsets: Sequence[int]
    sizes: Sequence[int]


class CheckpointReader:
    """Reads a checkpoint's tensors, or boxes of them, and opens only the files that hold those.

    That takes `boxes`, which the ranks list between them. Without it every file is opened.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, boxes: Iterable[StoredBox] | None = None
    ) -> None:
        self.folder, self.manifest = folder, manifest
        self._files: dict[str, Any] = {}
        self._boxes: dict[str, list[StoredBox]] = defaultdict(list)
        for box in self.list_boxes(manifest.files) if boxes is None else boxes:
            self._boxes[box.key].append(box)

    def __contains__(self, key: str) -> bool:
        return key in self.manifest.shapes

    def list_boxes(self, file_names: Iterable[str]) -> Iterator[StoredBox]:
        for name in file_names:
            file = self._file(name)
            for key, placing in json.loads(file.metadata()[SHARDING_KEY]).items():
                yield StoredBox(
                    key, name, placing["saved_offsets"], file.get_slice(key).get_shape()
                )

    def read(self, key: str) -> Tensor:
        return self.read_box(key, tuple(slice(0, size) for size in self.manifest.shapes[key]))

    def read_box(self, key: str, wanted: tuple[slice, ...]) -> Tensor:
        result = torch.empty([part.stop - part.start for part in wanted], dtype=torch.float32)
        filled = 0
        for _, file_name, offsets, sizes in self._boxes[key]:
            overlap = [
                (max(part.start, offset), min(part.stop, offset + size))
                for part, offset, size in zip(wanted, offsets, sizes, strict=True)
            ]
            if all(first < end for first, end in overlap):
                values = self._file(file_name).get_slice(key)[_shifted(overlap, offsets) or ...]
                result[_shifted(overlap, [part.start for part in wanted])] = values
                filled += values.numel()
        if filled != result.numel():
            raise DamagedCheckpointError(f"the checkpoint holds only a part of {key}")
        return result

    def _file(self, name: str) -> Any:
        if name not in self._files:
            try:
                self._files[name] = safe_open(self.folder / name, framework="pt")
            except (OSError, SafetensorError) as error:
                raise DamagedCheckpointError(f"{self.folder}: {name}: {error}") from error
        return self._files[name]


def _shifted(ranges: Sequence[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), at in zip(ranges, origin, strict=True))
