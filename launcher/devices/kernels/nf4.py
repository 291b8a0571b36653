"""Matrices in four bits, by bitsandbytes. `families/nf4.py` says how they are cut into blocks."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.kernels.traced import closed_operator
from launcher.families.nf4 import BLOCK, blocks_in

# Quantising has several temporaries of its input's size.
BLOCKS_AT_ONCE = 1 << 13


class Nf4(NamedTuple):
    """A matrix, or a stack of them."""

    # [..., row, block, BLOCK / 2], in bytes.
    codes: Tensor
    # [..., row, block], in fp32: each block's largest magnitude.
    scales: Tensor

    @classmethod
    def empty(cls, shape: torch.Size, device: torch.device) -> "Nf4":
        blocks = (*shape[:-1], blocks_in(shape[-1]))
        codes = torch.empty(*blocks, BLOCK // 2, dtype=torch.uint8, device=device)
        return cls(codes, torch.empty(blocks, dtype=torch.float32, device=device))


@cache
def library() -> Any:
    """`bitsandbytes.functional`"""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # torch_npu answers for CUDA, whose kernels bitsandbytes would then fail to load.
    has_cuda = torch.backends.cuda.is_built() and torch.cuda.is_available()
    # With `kernels` in reach, the import would fetch and run a matmul from the hub.
    with _hidden("kernels"), mock.patch.object(torch.cuda, "is_available", lambda: has_cuda):
        import bitsandbytes
    return bitsandbytes.functional


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    imported, modules[package] = modules.get(package), None
    try:
        yield
    finally:
        del modules[package]
        if imported is not None:
            modules[package] = imported


def levels() -> Tensor:
    """The 16 numbers that a code stands for, from -1 to 1."""
    return library().get_4bit_type("nf4", device="cpu")


def in_blocks(values: Tensor) -> Tensor:
    """[..., row, block, BLOCK]"""
    if missing := -values.shape[-1] % BLOCK:
        values = functional.pad(values, (0, missing))
    return values.unflatten(-1, (-1, BLOCK))


def quantised(values: Tensor) -> Nf4:
    """On the host, so that a value between two levels gets the same one on every device."""
    blocks = in_blocks(values.float().cpu())
    result = Nf4.empty(values.shape, blocks.device)
    flat = blocks.reshape(-1, BLOCK), result.codes.view(-1, BLOCK // 2), result.scales.view(-1)
    for some, codes, scales in zip(*(each.split(BLOCKS_AT_ONCE) for each in flat), strict=True):
        packed, state = library().quantize_4bit(some, blocksize=BLOCK, quant_type="nf4")
        codes.copy_(packed.view_as(codes))
        scales.copy_(state.absmax)
    return result


def _dequantised(codes: Tensor, scales: Tensor, columns: int, like: Tensor) -> Tensor:
    shape = (*scales.shape[:-1], scales.shape[-1] * BLOCK)
    state = library().QuantState(
        scales.view(-1), shape, blocksize=BLOCK, quant_type="nf4", dtype=like.dtype
    )
    # For an NPU it has plain operators, which it would try to compile in every call.
    with torch.compiler.set_stance("force_eager") if codes.device.type == "npu" else nullcontext():
        values = library().dequantize_4bit(codes.view(-1, 1), state)
    return values[..., :columns].contiguous()


# The result has the type of `like`. That is the tensor which it will multiply, so a compiler can
# neither make it early nor keep forward's for backward.
dequantised = closed_operator(
    "dequantised_nf4(Tensor codes, Tensor scales, int columns, Tensor like) -> Tensor",
    _dequantised,
    lambda codes, scales, columns, like: like.new_empty(*scales.shape[:-1], columns),
)
