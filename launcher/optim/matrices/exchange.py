"""Joins each matrix on one rank, transforms it there, and gives every holder its part back."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from launcher.engine.rank import Rank
from launcher.families.tensors import Fusion
from launcher.optim.kernels.base import Slot
from launcher.optim.matrices.assignment import MatrixTask, Share, SplitMatrix, assign

# The most elements in a batch of equal matrices. On CPU a batch stays in the cache.
BATCH_ELEMENTS, CPU_BATCH_ELEMENTS = 1 << 26, 1 << 19

Kind = TypeVar("Kind", bound=Hashable)


class _Link(NamedTuple):
    """One box of a matrix, between the rank that holds it and the rank that works on it."""

    name: str
    # Among the boxes of its share.
    number: int
    box: tuple[slice, slice]
    holder: int
    worker: int


class _Route(NamedTuple):
    """This rank's links in one direction of one round, in an order that all ranks agree on."""

    links: list[_Link]
    # Whether any rank at all sends to another.
    needs_collective: bool


class _Round(NamedTuple):
    # This rank's own work: matrices of one kind and one shape together.
    batches: list[list[SplitMatrix]]
    inward: _Route
    outward: _Route


class WholeMatrices(Generic[Kind]):
    """Transforms the slots' `grad` in place. All ranks build it together, and call it together.

    Only matrices of one `kind_of(name)` are batched. They travel and are transformed in `dtype`.
    """

    def __init__(
        self, slots: Sequence[Slot], kind_of: Callable[[str], Kind], rank: Rank, dtype: torch.dtype
    ) -> None:
        self._kind_of, self._rank, self._dtype = kind_of, rank, dtype
        self._held = {slot.name: [box.values for box in slot.boxes(slot.grad)] for slot in slots}
        matrices = _joined(rank.gather_json([_describe(slot) for slot in slots]))
        self._rounds = [self._plan(tasks) for tasks in assign(matrices, rank.world_size)]

    def _plan(self, tasks: list[MatrixTask]) -> _Round:
        alike: dict[Hashable, list[SplitMatrix]] = defaultdict(list)
        for matrix, worker in tasks:
            if worker == self._rank.index:
                alike[self._kind_of(matrix.name), matrix.shape, matrix.fusion].append(matrix)
        limit = CPU_BATCH_ELEMENTS if self._rank.device.type == "cpu" else BATCH_ELEMENTS
        batches = []
        for matrices in alike.values():
            count = max(1, limit // (matrices[0].shape[0] * matrices[0].shape[1]))
            batches += [matrices[first : first + count] for first in range(0, len(matrices), count)]
        inward = [(task, share) for task in tasks for share in task.matrix.sources(task.worker)]
        outward = [(task, share) for task in tasks for share in task.matrix.shares]
        return _Round(batches, self._route(inward), self._route(outward))

    def _route(self, shares: list[tuple[MatrixTask, Share]]) -> _Route:
        links = [
            _Link(matrix.name, number, _slices(*box), share.rank, worker)
            for (matrix, worker), share in shares
            if self._rank.index in (share.rank, worker)
            for number, box in enumerate(share.boxes)
        ]
        return _Route(links, any(share.rank != task.worker for task, share in shares))

    def transform(self, function: Callable[[Kind, Tensor], Tensor]) -> None:
        """`function` gets matrices as [count, rows, columns], and gives as many back."""
        for each in self._rounds:
            self._run_round(each, function)

    def _run_round(self, work: _Round, function: Callable[[Kind, Tensor], Tensor]) -> None:
        stacks = [self._empty(len(batch), *batch[0].shape) for batch in work.batches]
        whole = {
            matrix.name: values
            for batch, stack in zip(work.batches, stacks, strict=True)
            for matrix, values in zip(batch, stack, strict=True)
        }
        held, joined = self._ends(work.inward, whole)
        self._send(held, joined, work.inward.needs_collective)
        for (first, *_), stack in zip(work.batches, stacks, strict=True):
            _transform_parts(stack, first.fusion, partial(function, self._kind_of(first.name)))
        held, joined = self._ends(work.outward, whole)
        self._send(joined, held, work.outward.needs_collective)

    def _ends(
        self, route: _Route, whole: dict[str, Tensor]
    ) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """The boxes in this rank's slots, and in its whole matrices, by the other end's rank."""
        held: list[list[Tensor]] = [[] for _ in range(self._rank.world_size)]
        joined: list[list[Tensor]] = [[] for _ in range(self._rank.world_size)]
        for name, number, box, holder, worker in route.links:
            if holder == self._rank.index:
                held[worker].append(self._held[name][number])
            if worker == self._rank.index:
                joined[holder].append(whole[name][box])
        return held, joined

    def _send(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], needs_collective: bool
    ) -> None:
        """`sources[r]` go to rank r, and `targets[r]` are filled from it."""
        own = self._rank.index
        _copy(targets[own], sources[own])
        if not needs_collective:
            return
        sources[own], targets[own] = [], []
        sent_sizes, sizes = (
            [sum(box.numel() for box in boxes) for boxes in side] for side in (sources, targets)
        )
        outgoing, incoming = (
            [box for boxes in side for box in boxes] for side in (sources, targets)
        )
        sent = self._empty(sum(sent_sizes))
        _copy(_views_like(outgoing, sent), outgoing)
        _copy(incoming, _views_like(incoming, self._rank.all_to_all(sent, sent_sizes, sizes)))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._rank.device)


def _describe(slot: Slot) -> list[Any]:
    boxes = [[*box.offsets, *box.values.shape] for box in slot.boxes(slot.grad)]
    fusion = slot.entry.tensor.fusion if slot.entry else None
    if fusion is None or fusion.is_one_matrix:
        fusion = Fusion(slot.parameter.shape[:1])
    return [slot.name, slot.parameter.shape, fusion.rows, fusion.groups, slot.counted, boxes]


def _joined(by_rank: list[list[list[Any]]]) -> list[SplitMatrix]:
    matrices: dict[str, SplitMatrix] = {}
    for rank, described in enumerate(by_rank):
        for name, (rows, columns), heights, groups, counted, boxes in described:
            fusion = Fusion(tuple(heights), groups)
            matrix = matrices.setdefault(name, SplitMatrix(name, (rows, columns), fusion, []))
            matrix.shares.append(Share(rank, counted, boxes))
    for name, (rows, columns), _, shares in matrices.values():
        if sum(share.size for share in shares if share.counted) != rows * columns:
            raise ValueError(f"{name}: the ranks' counted shares do not make up the whole matrix")
    return list(matrices.values())


def _slices(row: int, column: int, rows: int, columns: int) -> tuple[slice, slice]:
    return slice(row, row + rows), slice(column, column + columns)


def _transform_parts(stack: Tensor, fusion: Fusion, function: Callable[[Tensor], Tensor]) -> None:
    """Each of the fused matrices is a view of [count, groups, rows of a group, columns]."""
    for part in stack.unflatten(1, (fusion.groups, -1)).split(list(fusion.rows), 2):
        matrices = part.flatten(1, 2).contiguous()
        result = function(matrices)
        if result.shape != matrices.shape:
            raise ValueError(f"transform gave {list(result.shape)} for {list(matrices.shape)}")
        if result.untyped_storage().data_ptr() == stack.untyped_storage().data_ptr():
            result = result.clone()
        part.copy_(result.unflatten(1, part.shape[1:3]))


def _views_like(boxes: list[Tensor], flat: Tensor) -> list[Tensor]:
    parts = flat.split([box.numel() for box in boxes]) if boxes else ()
    return [part.view(box.shape) for part, box in zip(parts, boxes, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
