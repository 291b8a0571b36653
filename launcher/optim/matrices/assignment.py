"""Which rank works on which matrix, and when. Every rank works out the same from the same facts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from launcher.families.tensors import Fusion

# What a rank takes on in one round, counted once for each rank that gets the result. It bounds the
# buffers. planning/memory.py repeats it.
ROUND_ELEMENTS = 1 << 26
# A matrix stays with a rank that holds it, unless that gives it this much more than an even share.
LOAD_TOLERANCE = 1.05


class Share(NamedTuple):
    """What one rank holds of a matrix."""

    rank: int
    # The counted shares hold each element once. The others are replicas.
    counted: bool
    # The first row, first column, rows and columns of each of its boxes.
    boxes: list[list[int]]

    @property
    def size(self) -> int:
        return sum(rows * columns for _, _, rows, columns in self.boxes)


class SplitMatrix(NamedTuple):
    """A parameter of two dimensions. Its rows may hold several matrices, which stay together."""

    name: str
    shape: tuple[int, int]
    fusion: Fusion
    shares: list[Share]

    @property
    def cost(self) -> int:
        """That of a matmul with its own transpose."""
        fusion, columns = self.fusion, self.shape[1]
        heights = (fusion.groups * rows for rows in fusion.rows)
        return sum(rows * columns * min(rows, columns) for rows in heights)

    def sources(self, worker: int) -> list[Share]:
        """The shares that `worker` joins. It takes its own replica in place of another rank's."""
        own = next((share for share in self.shares if share.rank == worker), None)
        counted = (share for share in self.shares if share.counted)
        return [own if own and own.boxes == share.boxes else share for share in counted]


class MatrixTask(NamedTuple):
    matrix: SplitMatrix
    worker: int


def assign(matrices: Sequence[SplitMatrix], ranks: int) -> list[list[MatrixTask]]:
    """Rounds of tasks. The costliest go first, so that a round has like work and like shapes."""
    loads = np.zeros(ranks)
    most_load = LOAD_TOLERANCE * sum(matrix.cost for matrix in matrices) / ranks
    round_of, taken = [0] * ranks, [0] * ranks
    rounds: dict[int, list[MatrixTask]] = defaultdict(list)
    for matrix in sorted(matrices, key=lambda each: (-each.cost, each.shape, each.name)):
        worker = min(matrix.shares, key=lambda share: (loads[share.rank], -share.size)).rank
        if loads[worker] > loads.min() and loads[worker] + matrix.cost > most_load:
            worker = int(loads.argmin())
        loads[worker] += matrix.cost
        size = sum(share.size for share in matrix.shares)
        if taken[worker] and taken[worker] + size > ROUND_ELEMENTS:
            round_of[worker], taken[worker] = round_of[worker] + 1, 0
        taken[worker] += size
        rounds[round_of[worker]].append(MatrixTask(matrix, worker))
    return [rounds[number] for number in range(len(rounds))]
