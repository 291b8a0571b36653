"""A run's way through its sources, over changes of weights, sources, batch and row length."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Any

from launcher.data.batches.collate import Rows
from launcher.data.batches.order import Order, Place
from launcher.data.batches.positions import Bookmark, Extent, Position, Stage
from launcher.data.batches.unread import Unread
from launcher.data.request import DataRequest
from launcher.errors import first_few

Weights = tuple[float, ...] | None
# Shuffling more rows together would delay every start by seconds, so their sources take turns.
MOST_JOINT_ROWS = 1 << 25


class Course:
    """The rows from `start` on, or from a new run's first step.

    A change begins a stage, in which each source goes on from its own position. `doubts` names
    the sources for which that is not possible.
    """

    def __init__(
        self,
        order: Order,
        training: Sequence[Rows],
        extents: Sequence[Extent],
        request: DataRequest,
        start: Bookmark | None = None,
        most_joint_rows: float = MOST_JOINT_ROWS,
    ) -> None:
        self.order, self.extents, self.request = order, extents, request
        self.unread = Unread(training)
        self.seed = None if request.dataset.no_shuffle else request.train.seed
        self.batch_sizes = request.train.batch_sizes
        is_large_blend = len(extents) > 1 and order.rows > most_joint_rows
        self._can_be_joint = self.seed is None or not is_large_blend
        self.doubts: list[str] = []
        if start is None:
            self.start = Bookmark(0, 0, 0, 0, self._first_stage(self._weights_at(1)))
        else:
            self.start = self._carried_over(start)
        self.total_steps = self._count_steps()
        # Each is made when it is first needed, from the one before it.
        self._stages = [self.start.stage]
        self._changes = [(self.start.stage.first_sample, self.start.stage.weights)]
        for step, _ in request.dataset.weight_schedule or ():
            if step > self.start.step and self._weights_at(step) != self._changes[-1][1]:
                self._changes.append((self.samples_after(step - 1), self._weights_at(step)))
        self._blend = lru_cache(4)(lambda number: self._stages[number].blend())

    def samples_after(self, step: int) -> int:
        """The steps before `start` may have had other batches than today's config gives them."""
        rows_in = self.batch_sizes.rows_in
        return self.start.samples + rows_in(step) - rows_in(self.start.step)

    def locate(self, sample: int) -> Place:
        number = self._stage_number(sample)
        stage = self._stages[number]
        if stage.kind != "turns":
            return self.order.locate(sample)
        source, taken = self._blend(number).locate(sample - stage.first_sample)
        position = stage.positions[source].after(taken)
        return Place(source, position.epoch, self.unread.next_row(source, position))

    def bookmark(self, step: int) -> Bookmark:
        start, samples = self.start, self.samples_after(step)
        rows = samples - start.samples
        tokens = start.counted_tokens + rows * self.request.seq_length
        stage = self._stages[self._stage_number(samples - 1)]
        return Bookmark(step, samples, start.counted_rows + rows, tokens, stage)

    def usage(self, step: int, estimate: bool = False) -> list[dict[str, Any]]:
        """Each source's name, tokens and epochs after `step`. An estimate shuffles nothing."""
        mark = self.bookmark(step)
        positions = mark.stage.positions_at(mark.samples)
        if estimate:
            tokens = list(map(_estimated_tokens, positions))
        elif mark.stage.kind == "fixed":
            tokens = self._tokens_row_by_row(mark.samples)
        else:
            tokens = [self.unread.tokens_read(*each) for each in enumerate(positions)]
        positions += mark.stage.dropped
        tokens += map(_estimated_tokens, mark.stage.dropped)
        return [
            {"name": each.source.name, "tokens": count, "epochs": count / each.source.tokens}
            for each, count in zip(positions, tokens, strict=True)
        ]

    def _tokens_row_by_row(self, samples: int) -> list[int]:
        sizes = [rows.cut(rows.row_length).row_tokens() for rows in self.unread.training]
        tokens = [0] * len(sizes)
        for source, _, index in map(self.order.locate, range(samples)):
            tokens[source] += int(sizes[source][index])
        return tokens

    def _count_steps(self) -> int:
        train, start = self.request.train, self.start
        if train.epochs is not None:
            rows = Fraction(str(train.epochs)) * self.order.epoch_size - start.counted_rows
        elif train.tokens is not None:
            rows = Fraction(train.tokens - start.counted_tokens, self.request.seq_length)
        else:
            return self.order.total_steps
        rows += self.batch_sizes.rows_in(start.step)
        return max(math.ceil(self.batch_sizes.steps_for(rows)), 1)

    def _weights_at(self, step: int) -> Weights:
        return self.request.dataset.weights_at(step) if len(self.extents) > 1 else None

    def _stage_number(self, sample: int) -> int:
        number = max(bisect_right(self._changes, sample, key=lambda change: change[0]) - 1, 0)
        for first_sample, weights in self._changes[len(self._stages) : number + 1]:
            last = self._stages[-1]
            positions = tuple(last.positions_at(first_sample))
            self._stages.append(Stage("turns", first_sample, weights, positions, last.dropped))
        return number

    def _first_stage(self, weights: Weights) -> Stage:
        positions = [
            Position.at_start(extent, number, self.seed)
            for number, extent in enumerate(self.extents)
        ]
        is_joint = weights is None and self._can_be_joint
        if is_joint:
            *offsets, rows = [0, *accumulate(extent.rows for extent in self.extents)]
            positions = [
                replace(each, readings=(replace(each.readings[0], joint_rows=rows, offset=offset),))
                for each, offset in zip(positions, offsets, strict=True)
            ]
        if self.order.full_shuffle or self.request.dataset.padded_samples:
            return Stage("fixed", 0, weights, tuple(positions))
        return Stage("joint" if is_joint else "turns", 0, weights, tuple(positions))

    def _carried_over(self, mark: Bookmark) -> Bookmark:
        """The same place, in a stage of today's sources and settings."""
        old, weights = mark.stage, self._weights_at(mark.step + 1)
        first = self._first_stage(weights)
        known = [*old.positions_at(mark.samples), *old.dropped]
        matches = _match(self.extents, [position.source for position in known])
        is_unchanged = (old.weights, matches) == (weights, list(range(len(old.positions)))) and all(
            _has_same_rows(position, extent, self.seed)
            for position, extent in zip(old.positions, self.extents, strict=True)
        )
        if "fixed" in (old.kind, first.kind):
            if not is_unchanged or old.kind != first.kind:
                self.doubts.append(
                    "dataset.padded_samples and finetune.full_shuffle_instruction_dataset do not "
                    "track how far each source has been read, so after this change some samples "
                    "will repeat and others be missed."
                )
            return replace(mark, stage=first)
        if is_unchanged:
            pairs = zip(old.positions, self.extents, strict=True)
            renamed = tuple(replace(position, source=extent) for position, extent in pairs)
            return replace(mark, stage=replace(old, positions=renamed))

        positions, altered = [], []
        streams = max(position.stream for position in known) + 1
        for source, (extent, match) in enumerate(zip(self.extents, matches, strict=True)):
            if match is None:
                positions.append(Position.at_start(extent, streams + source, self.seed))
            elif _can_be_cut_again(known[match], extent):
                moved = replace(known[match], source=extent)
                positions.append(self.unread.reopened(source, moved, self.seed))
            else:
                positions.append(_as_far_into(extent, known[match], self.seed))
                altered.append(extent.name)
        if altered:
            self.doubts.append(
                f"{first_few(altered)}: the rows to train on have changed. The run keeps its "
                "relative position in them, so in this epoch some may repeat and others be "
                "missed."
            )
        dropped = tuple(each for number, each in enumerate(known) if number not in matches)
        stage = Stage("turns", mark.samples, weights, tuple(positions), dropped)
        return replace(mark, stage=stage, counted_rows=sum(map(self.unread.rows_read, positions)))


def _match(extents: Sequence[Extent], known: Sequence[Extent]) -> list[int | None]:
    """For each source its number among the known ones: by its content, or else by its path."""
    matches: list[int | None] = [None] * len(extents)
    free = dict(enumerate(known))
    for fields in (("content", "place"), ("content",), ("place",)):
        numbers: dict[tuple[str, ...], list[int]] = {}
        for number, extent in free.items():
            numbers.setdefault(tuple(getattr(extent, key) for key in fields), []).append(number)
        for source, extent in enumerate(extents):
            candidates = numbers.get(tuple(getattr(extent, key) for key in fields))
            if matches[source] is None and candidates:
                matches[source] = match = candidates.pop(0)
                del free[match]
    return matches


def _has_same_rows(position: Position, extent: Extent, seed: int | None) -> bool:
    old = position.source
    return (
        (old.rows, old.row_length) == (extent.rows, extent.row_length)
        and position.readings[-1].seed == seed
        and _can_be_cut_again(position, extent)
    )


def _can_be_cut_again(position: Position, extent: Extent) -> bool:
    """Whether today's source gives the rows that were read. Packing follows each sample's size."""
    old = position.source
    is_packed = any(reading.row_length for reading in position.readings)
    return old.units == extent.units and (not is_packed or old.tokens == extent.tokens)


def _as_far_into(extent: Extent, old: Position, seed: int | None) -> Position:
    """As many rows into an edited source, or the same share of it if they have another length."""
    rows = old.source.rows if old.source.row_length == extent.row_length else extent.rows
    return Position.at_start(extent, old.stream, seed).after(round(old.estimated_epochs * rows))


def _estimated_tokens(position: Position) -> int:
    return round(position.estimated_epochs * position.source.tokens)
