"""Which row comes at each place of a run: a function of the seed, the sizes and the batch size."""

import math
import struct
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from launcher.data.batches.cuts import RowKey
from launcher.data.request import DataRequest

# Each use of the seed has a stream of its own.
EPOCH_STREAM, RUN_STREAM, SOURCE_STREAM, DOCUMENT_STREAM = range(4)
FEISTEL_ROUNDS = 8


class Place(NamedTuple):
    source: int
    epoch: int
    row: RowKey


def permutation(size: int, seed: int, *stream: int) -> np.ndarray:
    # RandomState, because NumPy promises its numbers will never change.
    words = [*divmod(seed % 2**64, 2**32), *stream]
    table = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    np.random.RandomState(words).shuffle(table)
    return table


def permuted(place: int, size: int, seed: int, *stream: int) -> int:
    """One item of a permutation of range(size), without the others.

    A Feistel network permutes all numbers of some even count of bits. It is applied until the
    result is below `size`, which takes at most four times on average.
    """
    half_bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    key = xxhash.xxh3_64_intdigest(repr([seed, *stream]).encode())
    while True:
        left, right = place >> half_bits, place & mask
        for turn in range(FEISTEL_ROUNDS):
            mixed = xxhash.xxh3_64_intdigest(struct.pack("<QB", right, turn), key)
            left, right = right, left ^ (mixed & mask)
        if (place := left << half_bits | right) < size:
            return place


class Blend:
    """Deals places to sources so that every start of the run is close to the weights.

    The sources are halved again and again, and each pair of halves takes turns as in drawing a
    line. So any place can be looked up without the ones before it.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = math.lcm(*(weight.denominator for weight in exact))
        self.sums = [0, *accumulate(int(weight * scale) for weight in exact)]

    def locate(self, place: int) -> tuple[int, int]:
        """The source, and how many places it had before this one."""
        low, high = 0, len(self.sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            taken = self._in_first_half(place, low, high)
            if self._in_first_half(place + 1, low, high) > taken:
                high, place = middle, taken
            else:
                low, place = middle, place - taken
        return low, place

    def counts(self, places: int) -> list[int]:
        """How many of the first `places` each source has."""

        def deal(places: int, low: int, high: int) -> list[int]:
            if high - low == 1 or not places:
                return [places] * (high - low)
            middle, taken = (low + high) // 2, self._in_first_half(places, low, high)
            return deal(taken, low, middle) + deal(places - taken, middle, high)

        return deal(places, 0, len(self.sums) - 1)

    def _in_first_half(self, places: int, low: int, high: int) -> int:
        half, whole = (
            self.sums[(low + high) // 2] - self.sums[low],
            self.sums[high] - self.sums[low],
        )
        return (2 * places * half + whole) // (2 * whole)


class Order:
    """The order of a run that never changes. `Course` follows one that does."""

    def __init__(self, sizes: Sequence[int], request: DataRequest) -> None:
        self.sizes = sizes
        self.offsets = [0, *accumulate(sizes)]
        self.shuffle = not request.dataset.no_shuffle
        self.full_shuffle = request.finetune.full_shuffle_instruction_dataset
        weights = request.dataset.weights
        self.blend = Blend(weights) if weights and len(sizes) > 1 else None
        train, batch_sizes = request.train, request.train.batch_sizes
        self.rows = self.epoch_size = self.offsets[-1]
        if request.dataset.padded_samples:
            self.epoch_size += -self.rows % train.global_batch_size
        if train.epochs is not None:
            epochs = Fraction(str(train.epochs))
            self.total_steps = math.ceil(batch_sizes.steps_for(epochs * self.epoch_size))
        else:
            steps = train.planned_steps(request.seq_length)
            assert steps is not None, "validation fills one of the lengths"
            self.total_steps = steps
            epochs = Fraction(batch_sizes.rows_in(steps), self.epoch_size)
        self.run_size = math.ceil(epochs) * self.epoch_size
        self.seed = train.seed
        self.has_run_table = self.run_size <= (request.dataset.shuffle_table_rows or math.inf)

        @lru_cache(maxsize=2 * len(sizes) + 2)
        def shuffled(size: int, *stream: int) -> np.ndarray:
            return permutation(size, train.seed, *stream)

        self.shuffled = shuffled

    def locate(self, sample: int) -> Place:
        if self.full_shuffle:
            cycle, within = divmod(sample, self.run_size)
            if self.has_run_table:
                sample += int(self.shuffled(self.run_size, RUN_STREAM, cycle)[within]) - within
            else:
                sample += permuted(within, self.run_size, self.seed, RUN_STREAM, cycle) - within
        epoch, slot = divmod(sample, self.epoch_size)
        if self.blend is not None:
            return self._locate_in_blend(self.blend, epoch * self.rows + slot % self.rows)
        if self.shuffle and not self.full_shuffle:
            slot = int(self.shuffled(self.epoch_size, EPOCH_STREAM, epoch)[slot])
        slot %= self.rows
        source = bisect_right(self.offsets, slot) - 1
        return Place(source, epoch, slot - self.offsets[source])

    def _locate_in_blend(self, blend: Blend, place: int) -> Place:
        source, taken = blend.locate(place)
        epoch, row = divmod(taken, self.sizes[source])
        if self.shuffle:
            # The full shuffle jumps between epochs, and mixes the rows by itself.
            turn = 0 if self.full_shuffle else epoch
            row = int(self.shuffled(self.sizes[source], SOURCE_STREAM, source, turn)[row])
        return Place(source, epoch, row)
