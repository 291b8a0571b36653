"""What `torch.save` wrote: a zip of one pickle and its storages. Tensors are read on demand."""

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor

from launcher.weights.megatron.pickles import Inert, blaming, counts, is_count, read_pickle

STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
}
# They all start with a storage, an offset, a shape and strides.
TENSOR_BUILDERS = ("._rebuild_tensor", "._rebuild_tensor_v2", "._rebuild_npu_tensor")
# Their first argument is the tensor.
TENSOR_WRAPPERS = (
    *("._rebuild_parameter", "._rebuild_parameter_with_state"),
    "._rebuild_device_tensor_from_cpu_tensor",
)
# A zip entry's own header: its signature, and the lengths of its name and extra field.
_ENTRY_HEADER = struct.Struct("<4s22xHH")
_BLOCK_BYTES = 1 << 24


@dataclass
class _Entry:
    """One uncompressed file of the zip."""

    path: Path
    start: int
    size: int
    # 0 once it is checked, or if torch was told to write none.
    checksum: int

    def read(self, first: int, count: int) -> bytearray:
        data = bytearray(count)
        with self.path.open("rb") as file:
            file.seek(self.start + first)
            if file.readinto(data) != count:
                raise EOFError("it ends too soon")
            if self.checksum:
                found = zlib.crc32(data) if count == self.size else self._checksum_in(file)
                if found != self.checksum:
                    raise zipfile.BadZipFile("a part of it does not match its checksum")
                self.checksum = 0
        return data

    def _checksum_in(self, file: BinaryIO) -> int:
        file.seek(self.start)
        checksum = 0
        for done in range(0, self.size, _BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, self.size - done)), checksum)
        return checksum


@dataclass(frozen=True)
class SavedTensor:
    """A strided view of a storage, which may be all of a rank's parameters."""

    storage: _Entry
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The values from its first to its last."""
        return 1 + sum(
            (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
        )

    def reshaped(self, shape: tuple[int, ...]) -> Self:
        if shape == self.shape:
            return self
        strides = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        is_dense = all(size == 1 or step == dense for size, step, dense in strides)
        if not is_dense or math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a tensor of {list(self.shape)} should be {list(shape)}")
        return replace(self, shape=shape, strides=_dense_strides(shape))

    def at(self, index: int) -> Self:
        """One slice along the first dimension."""
        offset = self.offset + index * self.strides[0]
        return replace(self, offset=offset, shape=self.shape[1:], strides=self.strides[1:])

    def transposed(self) -> Self:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def read(self) -> Tensor:
        size = self.dtype.itemsize
        with blaming(self.storage.path):
            data = self.storage.read(self.offset * size, self.span * size)
        return torch.frombuffer(data, dtype=self.dtype).as_strided(self.shape, self.strides)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class _Range(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._size)[whence] + offset)
        return self._position

    def readinto(self, target: Any) -> int:
        self._file.seek(self._start + min(self._position, self._size))
        data = self._file.read(max(0, min(len(target), self._size - self._position)))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class Archive:
    """A whole file, or `size` bytes of it from `start`. `content` is the saved object."""

    def __init__(self, path: Path, start: int = 0, size: int | None = None) -> None:
        self.path, self._start = path, start
        self._entries: dict[str, _Entry] = {}
        with blaming(path):
            self._size = regular_size(path) if size is None else size
            with (
                path.open("rb") as file,
                zipfile.ZipFile(_Range(file, start, self._size)) as zipped,
            ):
                self._listed = {each.filename.partition("/")[2]: each for each in zipped.infolist()}
            if "byteorder" in self._listed and self._whole("byteorder") != b"little":
                raise ValueError("it is big-endian")
            self.content = read_pickle(self._whole("data.pkl"))

    def _whole(self, name: str) -> bytes:
        entry = self._entry(name)
        return bytes(entry.read(0, entry.size))

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            listed = self._listed[name]
            with self.path.open("rb") as file:
                file.seek(self._start + listed.header_offset)
                header = file.read(_ENTRY_HEADER.size).ljust(_ENTRY_HEADER.size)
            signature, *lengths = _ENTRY_HEADER.unpack(header)
            first = listed.header_offset + _ENTRY_HEADER.size + sum(lengths)
            if listed.compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile("it is compressed, which torch never does")
            if signature != b"PK\3\4" or not 0 <= first <= self._size - listed.file_size:
                raise zipfile.BadZipFile("a part of it lies outside the file")
            self._entries[name] = _Entry(
                self.path, self._start + first, listed.file_size, listed.CRC
            )
        return self._entries[name]

    def tensor(self, record: Any) -> SavedTensor | None:
        """The tensor that a part of `content` stands for. None unless it holds plain floats."""
        if isinstance(record, Inert) and record.name.endswith(TENSOR_WRAPPERS):
            record = record.arguments[0]
        if not isinstance(record, Inert):
            return None
        builder, arguments = record.name, record.arguments
        if builder == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes
            builder, arguments = arguments[0].name, arguments[2]
        if not builder.endswith(TENSOR_BUILDERS):
            return None
        (_, storage_type, key, *_), offset, shape, strides = arguments[:4]
        if (dtype := STORAGE_TYPES.get(storage_type.name)) is None:
            return None
        if not (isinstance(key, str) and is_count(offset)):
            raise ValueError("a tensor has no place")
        saved = SavedTensor(
            self._entry(f"data/{key}"), dtype, offset, counts(shape), counts(strides)
        )
        if (
            not 0
            < math.prod(saved.shape)
            <= saved.span
            <= saved.storage.size // dtype.itemsize - offset
        ):
            raise ValueError("a tensor does not fit its storage")
        return saved


def regular_size(path: Path) -> int:
    """Opening a pipe or a device in its place could hang."""
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is no regular file")
    return size
