"""What every kernel works on, and what it has to do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.engine.parameters import Box, Entry
from launcher.optim.algorithm import Algorithm, Step
from launcher.optim.kernels.trace import trace
from launcher.options.optimizer import ParameterFacts


@dataclass
class Slot:
    """This rank's piece of one parameter."""

    name: str
    # The fp32 master, updated in place.
    weight: Tensor
    # Shaped like the weight, and in the same storage in every step.
    grad: Tensor
    # The model's copy to refresh: in 16 bits, or on another device.
    # None when `weight` is the model's own.
    model_weight: Tensor | None
    full_ndim: int
    # False for a replica or a tied copy, so that norms count each element once.
    counted: bool
    # For a flat piece: its local tensor, and its first element's index there. None: it is whole.
    entry: Entry | None = None
    start: int = 0

    @property
    def parameter(self) -> ParameterFacts:
        if self.entry is None:
            return ParameterFacts.of_plain_tensor(self.name, self.weight.shape)
        return self.entry.tensor.for_optimizer

    @property
    def model_type(self) -> torch.dtype:
        return (self.weight if self.model_weight is None else self.model_weight).dtype

    def boxes(self, values: Tensor) -> list[Box]:
        """Where `values`, which are shaped like the weight, lie in the whole parameter."""
        if self.entry is None:
            return [Box((0,) * values.ndim, values)]
        return list(self.entry.pieces(values, self.start))


class SlotWithState(NamedTuple):
    """All that one update reads and writes: a slot, and the optimizer's state for it."""

    slot: Slot
    state: dict[str, Tensor]

    def tensors(self) -> list[Tensor]:
        """Gradient, weight, state, and last the model's copy if there is one."""
        slot = self.slot
        copy = [] if slot.model_weight is None else [slot.model_weight]
        return [slot.grad, slot.weight, *self.state.values(), *copy]


class StorageFormat(NamedTuple):
    """What the pieces of one kernel have in common."""

    device: torch.device
    grad_type: torch.dtype
    copy_type: torch.dtype | None
    weight_type: torch.dtype
    # Each tensor is one run of memory in the same order, so a kernel may take raw addresses.
    flat: bool


def format_of(piece: SlotWithState) -> StorageFormat:
    slot, weight = piece.slot, piece.slot.weight
    tensors = piece.tensors()
    shape, device = weight.shape, weight.device
    if any(tensor.shape != shape or tensor.device != device for tensor in tensors):
        found = ", ".join(f"{list(tensor.shape)} on {tensor.device}" for tensor in tensors)
        raise ValueError(f"{slot.name}: its gradient, weight and state differ: {found}")
    if any(tensor.dtype != weight.dtype for tensor in piece.state.values()):
        raise ValueError(f"{slot.name}: its state is not {weight.dtype}")
    # A subclass such as DTensor has no memory of its own.
    plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
    orders = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    flat = plain and any(
        all(tensor.is_contiguous(memory_format=order) for tensor in tensors) for order in orders
    )
    copy_type = None if slot.model_weight is None else slot.model_weight.dtype
    return StorageFormat(device, slot.grad.dtype, copy_type, weight.dtype, flat)


def sum_type(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def cut_into_blocks(sizes: np.ndarray, block_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each block's piece, and each piece's first block."""
    counts = -(-sizes // block_size)
    return np.repeat(np.arange(len(sizes)), counts), np.cumsum(counts) - counts


class Kernel(ABC):
    """One way to run an algorithm, bound to pieces of one layout."""

    def __init__(
        self, algorithm: Algorithm, pieces: Sequence[SlotWithState], layout: StorageFormat
    ) -> None:
        self.algorithm = algorithm
        self.pieces = pieces
        self.layout = layout

    def sums(self, with_weights: bool) -> Tensor:
        """A row for each piece: the sums of grad^2 and, if asked for, weight^2 and grad*weight."""
        device = self.layout.device
        slots = [piece.slot for piece in self.pieces]
        sums = torch.zeros(len(slots), 3, dtype=sum_type(device), device=device)
        sums[:, 0] = self._squares([slot.grad for slot in slots])
        if with_weights:
            sums[:, 1] = self._squares([slot.weight for slot in slots])
            if self.algorithm.options.l2_regularization:
                sums[:, 2] = torch.stack([(slot.grad * slot.weight).sum() for slot in slots])
        return sums

    def _squares(self, tensors: list[Tensor]) -> Tensor:
        # On CPU, torch's fp32 norm of a long tensor loses digits.
        on_cpu = self.layout.device.type == "cpu"
        dtype = torch.float64 if on_cpu else self.layout.weight_type
        norms = torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
        return norms.to(sum_type(self.layout.device)).square_()

    @abstractmethod
    def apply(self, step: Step, factors: np.ndarray) -> None:
        """Update piece i with the gradient `factors[i, 0] * grad + factors[i, 1] * weight`."""


class CompiledKernel(Kernel):
    """The base of kernels that compile the formula and work on raw addresses."""

    def __init__(
        self, algorithm: Algorithm, pieces: Sequence[SlotWithState], layout: StorageFormat
    ) -> None:
        super().__init__(algorithm, pieces, layout)
        # Holding the storage keeps the addresses valid, whatever becomes of a tensor's `.data`.
        self._tensors = rows = [[tensor.detach() for tensor in piece.tensors()] for piece in pieces]
        self._written = [tensor for row in rows for tensor in row[1:]]
        self.types = tuple(tensor.dtype for tensor in rows[0])
        self.sizes = np.array([row[0].numel() for row in rows], np.int64)
        self.addresses = np.array([[tensor.data_ptr() for tensor in row] for row in rows], np.int64)
        self.program = trace(algorithm)

    def apply(self, step: Step, factors: np.ndarray) -> None:
        by_name = self.algorithm.kernel_coefficients(step)
        self.launch([float(by_name[name]) for name in self.program.coefficient_names], factors)
        # Autograd can't see writes by address.
        torch.autograd.graph.increment_version(self._written)

    @abstractmethod
    def launch(self, coefficients: list[float], factors: np.ndarray) -> None: ...
