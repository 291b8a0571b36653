"""Pairs quantised weights with their scales, so that they read as fp32. Pairing needs no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.errors import UserError
from launcher.families.quantisation import Quantisation
from launcher.weights.huggingface.entries import FLOAT_TYPES, KEY, SafetensorsEntry, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

# What four bits stand for: a sign, two bits of exponent and one of mantissa.
FP4_VALUES = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
MXFP4_BLOCK_BYTES = 16


@dataclass(frozen=True)
class Fp8Blocks:
    """Each block of a matrix has a scale. The last blocks may be cut short."""

    values: SafetensorsEntry
    scales: SafetensorsEntry
    block: tuple[int, int]
    dtype = "F32"

    def __post_init__(self) -> None:
        counts = (math.ceil(n / size) for n, size in zip(self.shape[-2:], self.block, strict=True))
        _check(self.scales, (*self.shape[:-2], *counts), FLOAT_TYPES)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def read(self, expert: int | None = None) -> Tensor:
        import torch

        values, (rows, columns) = self.values.read(expert).float(), self.block
        by_column = self.scales.read(expert).float()[..., torch.arange(self.shape[-1]) // columns]
        for band, scales in zip(values.split(rows, -2), by_column.split(1, -2), strict=True):
            band.mul_(scales)
        return values


@dataclass(frozen=True)
class Mxfp4:
    """gpt-oss's experts. 32 inputs share a power of two, and a byte holds two, low bits first.

    They are packed as [experts, outputs, inputs], and read as [experts, inputs, outputs].
    """

    blocks: SafetensorsEntry
    scales: SafetensorsEntry
    dtype = "F32"

    def __post_init__(self) -> None:
        _check(self.blocks, (*self.blocks.shape[:3], MXFP4_BLOCK_BYTES), ("U8",))
        _check(self.scales, self.blocks.shape[:3], ("U8",))

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, blocks, block_bytes = self.blocks.shape
        return experts, 2 * blocks * block_bytes, outputs

    def read(self, expert: int | None = None) -> Tensor:
        import torch

        pairs = torch.tensor([(low, high) for high in FP4_VALUES for low in FP4_VALUES])
        values = torch.nn.functional.embedding(self.blocks.read(expert).int(), pairs).flatten(-2)
        scales = self.scales.read(expert).view(torch.float8_e8m0fnu).float()
        return values.mul_(scales.unsqueeze(-1)).flatten(-2).mT


@dataclass(frozen=True)
class Int4Groups:
    """Kimi's experts. An int32 holds eight inputs' values plus 8, low bits first."""

    packed: SafetensorsEntry
    scales: SafetensorsEntry
    group_size: int
    dtype = "F32"

    def __post_init__(self) -> None:
        _check(self.packed, self.packed.shape, ("I32",))
        _check(self.scales, (*self.shape[:-1], self.shape[-1] // self.group_size), FLOAT_TYPES)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.packed.shape[:-1], 8 * self.packed.shape[-1]

    def read(self, expert: int | None = None) -> Tensor:
        import torch

        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        values = ((self.packed.read(expert)[..., None] >> shifts & 15) - 8).flatten(-2).float()
        by_group = values.unflatten(-1, (-1, self.group_size))
        return by_group.mul_(self.scales.read(expert).float()[..., None]).flatten(-2)


def dequantised(
    stored: Mapping[str, SafetensorsEntry], quantisation: Quantisation | None
) -> dict[str, StoredTensor]:
    """Under the names of the unquantised model. Scales without a weight are left as they are."""
    result: dict[str, StoredTensor] = dict(stored)
    if quantisation is None:
        return result

    def take_scales(entry: SafetensorsEntry, key: str) -> SafetensorsEntry:
        if result.pop(key, None) is None:
            raise UserError(
                f"{KEY}: {entry.key} in {entry.file} is quantised, but no file has {key}"
            )
        return stored[key]

    for key, entry in stored.items():
        if quantisation.method == "fp8":
            if entry.dtype == "F8_E4M3" and len(entry.shape) >= 2:
                scales = take_scales(entry, f"{key}_scale_inv")
                result[key] = Fp8Blocks(entry, scales, quantisation.block)
        elif quantisation.method == "int4":
            if (name := key.removesuffix("_packed")) != key and len(entry.shape) >= 2:
                scales = take_scales(entry, f"{name}_scale")
                result[name] = Int4Groups(entry, scales, quantisation.block[1])
                del result[key]
                result.pop(f"{name}_shape", None)
        elif (name := key.removesuffix("_blocks")) not in stored and len(entry.shape) == 4:
            result[name] = Mxfp4(entry, take_scales(entry, f"{name}_scales"))
            del result[key]
    return result


def _check(entry: SafetensorsEntry, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
    if entry.shape != shape or entry.dtype not in dtypes:
        raise UserError(
            f"{KEY}: {entry.key} in {entry.file} is {entry.dtype} {list(entry.shape)}, but "
            f"quantization_config calls for {' or '.join(dtypes)} {list(shape)}"
        )
