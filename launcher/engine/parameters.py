"""The parameter table: where each local tensor lies in the whole model.

Megatron has no global names: every stage has a `layers.0`, and a tied output layer has a name of
its own. The table joins each local tensor to its entry in the model's description.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from launcher.families.tensors import TensorSpec


class Span(NamedTuple):
    """A run of indices along the split dimension."""

    local_start: int
    full_start: int
    length: int


class Box(NamedTuple):
    """A box of the full tensor, and the local view that holds it."""

    offsets: tuple[int, ...]
    values: Tensor

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(
            slice(offset, offset + size)
            for offset, size in zip(self.offsets, self.values.shape, strict=True)
        )


@dataclass(frozen=True, eq=False)
class Entry:
    """One local tensor, and the part of the described one that it holds."""

    tensor: TensorSpec
    # Or a buffer.
    parameter: Tensor
    module: nn.Module
    spans: tuple[Span, ...] = ()
    # Another tensor rank, or for a tied weight the first stage, holds the same values.
    is_replica: bool = False
    # Then it is shared over the experts' own tensor and data groups.
    is_expert: bool = False

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_saved(self) -> bool:
        return self.parameter.requires_grad or self.tensor.is_buffer

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Box]:
        """Views of `values`, which are the local tensor's elements from flat index `start` on."""
        flat, taken = values.view(-1), 0
        for offsets, sizes in flat_range_boxes(self.parameter.shape, start, start + len(flat)):
            box = flat[taken : taken + math.prod(sizes)].view(sizes)
            taken += box.numel()
            if self.tensor.split is None:
                yield Box(offsets, box)
                continue
            dim = self.tensor.split.dim
            for span in self.spans:
                first = max(span.local_start, offsets[dim])
                end = min(span.local_start + span.length, offsets[dim] + sizes[dim])
                if first < end:
                    moved = list(offsets)
                    moved[dim] = span.full_start + first - span.local_start
                    yield Box(tuple(moved), box.narrow(dim, first - offsets[dim], end - first))


def flat_range_boxes(
    shape: Sequence[int], start: int, end: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Offsets and sizes of the boxes that make up a range of flat indices, in order."""
    if not shape:
        yield from [((), ())] * (end - start)
        return
    row_size = math.prod(shape[1:])
    while start < end:
        row, within = divmod(start, row_size)
        whole_rows = 0 if within else (end - start) // row_size
        if whole_rows:
            yield (row, *[0] * (len(shape) - 1)), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            stop = min(row_size, within + end - start)
            for offsets, sizes in flat_range_boxes(shape[1:], within, stop):
                yield (row, *offsets), (1, *sizes)
            start += stop - within


def split_spans(local_size: int, full_size: int, rank: int, stride: int = 1) -> tuple[Span, ...]:
    """A rank's share. With stride 2 (SwiGLU) it has a share of each half; padding has no span."""
    length = local_size // stride
    if stride == 1:
        return (Span(0, rank * length, max(0, min(length, full_size - rank * length))),)
    return tuple(
        Span(part * length, part * full_size // stride + rank * length, length)
        for part in range(stride)
    )
