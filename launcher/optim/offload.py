"""`optimizer.offload`: master weights and state on the host, gradients and model on a device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.optim.algorithm import DIRECTION, Algorithm, Step
from launcher.optim.kernels import build_kernels
from launcher.optim.kernels.base import Kernel, Slot, SlotWithState, StorageFormat, sum_type

# The elements that cross together. planning/host_memory.py repeats these three.
BUCKET_SIZE = 1 << 23
# While one bucket is updated, the next arrives and the one before it leaves.
STAGING_BUFFERS = 3
LARGEST_SLAB_BYTES = 1 << 30
SMALLEST_SLAB_BYTES, ALIGNMENT_BYTES = 1 << 20, 64


class PinnedMemory:
    """Cuts tensors out of large slabs, because torch rounds each pinned one up to a power of 2."""

    def __init__(self) -> None:
        self._unused: list[Tensor] = []
        self._total_bytes = 0

    def empty(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        needed = -(-size * dtype.itemsize // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        fitting = (index for index, rest in enumerate(self._unused) if len(rest) >= needed)
        if (index := next(fitting, len(self._unused))) == len(self._unused):
            wanted = max(needed, SMALLEST_SLAB_BYTES, min(self._total_bytes, LARGEST_SLAB_BYTES))
            slab_bytes = 1 << (wanted - 1).bit_length()
            self._unused.append(torch.empty(slab_bytes, dtype=torch.uint8, pin_memory=True))
            self._total_bytes += slab_bytes
        taken, self._unused[index] = self._unused[index][:needed], self._unused[index][needed:]
        return taken.view(dtype)[:size]


class Copy(NamedTuple):
    target: Tensor
    source: Tensor


class Crossing(NamedTuple):
    """One bucket's copies: to the host before its work, and back after it."""

    downloads: Sequence[Copy]
    uploads: Sequence[Copy]


class CopyStreams:
    """Overlaps the host's work with copies in both directions. `module` is as `torch.cuda`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._down, self._up = module.Stream(), module.Stream()

    def run(self, crossings: Sequence[Crossing], work: Callable[[int], None]) -> None:
        """Calls `work(i)` between bucket i's copies. Buckets take the staging buffers in turn.

        The copies follow what the device was given before, and precede what it is given next.
        """
        compute = self._module.current_stream()
        self._down.wait_stream(compute)
        arrived = [self._start(self._down, crossings[0].downloads)]
        left: list[Any] = []
        for index, crossing in enumerate(crossings):
            if (following := index + 1) < len(crossings):
                if following >= STAGING_BUFFERS:
                    self._down.wait_event(left[following - STAGING_BUFFERS])
                arrived.append(self._start(self._down, crossings[following].downloads))
            arrived[index].synchronize()
            work(index)
            left.append(self._start(self._up, crossing.uploads))
        compute.wait_stream(self._up)

    def _start(self, stream: Any, copies: Sequence[Copy]) -> Any:
        """Gives the event of their end."""
        with self._module.stream(stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return stream.record_event()


class Host:
    """The host's side of one rank's update: its memory, and its way to the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.memory = PinnedMemory()
        self.streams = CopyStreams(torch.get_device_module(device))
        self._staging: dict[tuple[int, str, torch.dtype], Tensor] = {}

    def staging(self, bucket: int, use: str, dtype: torch.dtype) -> Tensor:
        key = (bucket % STAGING_BUFFERS, use, dtype)
        if key not in self._staging:
            self._staging[key] = torch.empty(BUCKET_SIZE, dtype=dtype, pin_memory=True)
        return self._staging[key]


class _Bucket(NamedTuple):
    kernel: Kernel
    # For each of the kernel's pieces, the piece that it was cut from.
    rows: list[int]
    crossing: Crossing


class OffloadedKernel(Kernel):
    """Runs the CPU's kernel on flat pieces whose `grad` and `model_weight` are on the device."""

    def __init__(self, algorithm: Algorithm, pieces: Sequence[SlotWithState], host: Host) -> None:
        grad_type = pieces[0].slot.grad.dtype
        layout = StorageFormat(host.device, grad_type, None, torch.float32, flat=True)
        super().__init__(algorithm, pieces, layout)
        self._host = host
        cuts = _cut_into_buckets([piece.slot.weight.numel() for piece in pieces])
        self._buckets = [self._bucket(number, ranges) for number, ranges in enumerate(cuts)]

    def _bucket(self, number: int, ranges: list[tuple[int, slice]]) -> _Bucket:
        on_host, downloads, uploads, used = [], [], [], 0
        for row, part in ranges:
            slot, state = self.pieces[row]
            staged = slice(used, used := used + part.stop - part.start)
            weight, copy = slot.weight[part], None
            grad = self._host.staging(number, "grad", slot.grad.dtype)[staged]
            downloads.append(Copy(grad, slot.grad[part]))
            own_state = {key: values[part] for key, values in state.items()}
            if DIRECTION in state:
                own_state[DIRECTION] = grad
                uploads.append(Copy(slot.grad[part], grad))
            if slot.model_weight is not None:
                if slot.model_weight.dtype != weight.dtype:
                    copy = self._host.staging(number, "weight", slot.model_weight.dtype)[staged]
                uploads.append(Copy(slot.model_weight[part], weight if copy is None else copy))
            own_slot = Slot(slot.name, weight, grad, copy, slot.full_ndim, slot.counted)
            on_host.append(SlotWithState(own_slot, own_state))
        [kernel] = build_kernels(self.algorithm, on_host)
        return _Bucket(kernel, [row for row, _ in ranges], Crossing(downloads, uploads))

    def sums(self, with_weights: bool) -> Tensor:
        """The gradient's norm is taken where it lies. For the weights' it has to cross too."""
        if not with_weights:
            return super().sums(with_weights)
        sums = np.zeros((len(self.pieces), 3))

        def add(index: int) -> None:
            kernel, rows, _ = self._buckets[index]
            sums[rows] += kernel.sums(with_weights).numpy()

        self._host.streams.run([each.crossing._replace(uploads=()) for each in self._buckets], add)
        return torch.from_numpy(sums).to(sum_type(self._host.device)).to(self._host.device)

    def apply(self, step: Step, factors: np.ndarray) -> None:
        def update(index: int) -> None:
            kernel, rows, _ = self._buckets[index]
            kernel.apply(step, factors[rows])

        self._host.streams.run([bucket.crossing for bucket in self._buckets], update)


def offloaded_kernels(
    host: Host, algorithm: Algorithm, pieces: Sequence[SlotWithState]
) -> list[Kernel]:
    """As `build_kernels`: one for each type of the model's weights."""
    by_type: dict[torch.dtype | None, list[SlotWithState]] = {}
    for piece in pieces:
        if piece.slot.weight.numel():
            copy = piece.slot.model_weight
            by_type.setdefault(None if copy is None else copy.dtype, []).append(piece)
    return [OffloadedKernel(algorithm, alike, host) for alike in by_type.values()]


def _cut_into_buckets(sizes: Sequence[int]) -> Iterator[list[tuple[int, slice]]]:
    """Each bucket's pieces by number, with the range of each that it holds."""
    ranges: list[tuple[int, slice]] = []
    free = BUCKET_SIZE
    for row, size in enumerate(sizes):
        start = 0
        while start < size:
            if not free:
                yield ranges
                ranges, free = [], BUCKET_SIZE
            stop = min(size, start + free)
            ranges.append((row, slice(start, stop)))
            start, free = stop, free - (stop - start)
    yield ranges
