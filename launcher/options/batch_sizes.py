"""The global batch size of each step, and the arithmetic between steps and rows."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction


class BatchSizes:
    """A run's batch sizes, from `[[from_step, global_batch_size], ...]`. Steps count from 1."""

    def __init__(self, stages: Sequence[Sequence[int]]) -> None:
        self.stages = [(first_step, size) for first_step, size in stages]
        self.sizes = [size for _, size in self.stages]
        # What has been trained when each stage begins.
        self._steps_before = [first_step - 1 for first_step, _ in self.stages]
        self._rows_before = [0]
        for (first_step, size), (next_step, _) in zip(self.stages, self.stages[1:], strict=False):
            self._rows_before.append(self._rows_before[-1] + (next_step - first_step) * size)

    @property
    def common_divisor(self) -> int:
        return math.gcd(*self.sizes)

    def at(self, step: int) -> int:
        return self.sizes[_stage_of(step - 1, self._steps_before)]

    def after_rows(self, rows: int) -> int:
        """The size of the step that follows so many rows."""
        return self.sizes[_stage_of(rows, self._rows_before)]

    def rows_in(self, steps: int) -> int:
        """The rows of a run's first `steps` steps."""
        stage = _stage_of(steps, self._steps_before)
        return self._rows_before[stage] + (steps - self._steps_before[stage]) * self.sizes[stage]

    def steps_for(self, rows: Fraction | int) -> Fraction:
        """The steps that a run's first `rows` rows take, with a share of the last one."""
        stage = _stage_of(rows, self._rows_before)
        within = Fraction(rows - self._rows_before[stage], self.sizes[stage])
        return self._steps_before[stage] + within

    def __str__(self) -> str:
        later = (f"{size:,} from step {step:,}" for step, size in self.stages[1:])
        return ", ".join([f"{self.sizes[0]:,} at first", *later])


def _stage_of(place: Fraction | int, starts: Sequence[int]) -> int:
    return max(bisect_right(starts, place) - 1, 0)
