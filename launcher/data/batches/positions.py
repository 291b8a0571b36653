"""How far each source has been read, in the few numbers that a checkpoint keeps."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from launcher.data.batches.order import Blend


@dataclass(frozen=True)
class Extent:
    """What tells a source's training part from others, and how large it is."""

    name: str
    # Digests of its tokens, and of its entry in `dataset.path`.
    content: str
    place: str
    # What rows are made of: tokens of text, or samples.
    units: int
    tokens: int
    rows: int
    # 0 where each sample is a row.
    row_length: int


@dataclass(frozen=True)
class EpochReading:
    """A part of an epoch: what was unread, cut into `rows` rows, shuffled, and read in turn."""

    row_length: int
    # None: file order.
    seed: int | None
    rows: int
    taken: int = 0
    # If all sources are shuffled together: their rows, and how many of them precede this source's.
    # `taken` then counts the rows of all.
    joint_rows: int | None = None
    offset: int = 0

    @property
    def share(self) -> float:
        """Of its rows, those that are read. In a joint shuffle it is the expected share."""
        if self.seed is None:
            return min(max(self.taken - self.offset, 0) / self.rows, 1.0)
        return self.taken / (self.joint_rows or self.rows)


@dataclass(frozen=True)
class Position:
    source: Extent
    # Seeds its shuffles, and stays as other sources come and go.
    stream: int
    epoch: int
    # Those of this epoch. The last is under way.
    readings: tuple[EpochReading, ...]

    @classmethod
    def at_start(cls, source: Extent, stream: int, seed: int | None, epoch: int = 0) -> Self:
        return cls(source, stream, epoch, (EpochReading(source.row_length, seed, source.rows),))

    def after(self, rows: int) -> Self:
        *earlier, last = self.readings
        beyond = last.taken + rows - (last.joint_rows or last.rows)
        if beyond < 0:
            return replace(self, readings=(*earlier, replace(last, taken=last.taken + rows)))
        epochs, taken = divmod(beyond, last.joint_rows or self.source.rows)
        reading = replace(last, rows=self.source.rows, taken=taken)
        return replace(self, epoch=self.epoch + 1 + epochs, readings=(reading,))

    @property
    def estimated_epochs(self) -> float:
        """It needs no data, as it takes a reading's rows to be of one size."""
        return self.epoch + 1 - math.prod(1 - reading.share for reading in self.readings)


@dataclass(frozen=True)
class Stage:
    """A part of a run with the same sources, weights, row length and seed."""

    # joint: the sources are shuffled together. turns: they take turns, each in its own order.
    # fixed: an option ties the order to the whole run, so it has no positions to go on from.
    kind: Literal["joint", "turns", "fixed"]
    first_sample: int
    # None: by size.
    weights: tuple[float, ...] | None
    # At `first_sample`, in the order of `dataset.path`.
    positions: tuple[Position, ...]
    # Of the sources that the run once had. One that returns goes on from there.
    dropped: tuple[Position, ...] = ()

    def blend(self) -> Blend:
        return Blend(self.weights or [position.source.rows for position in self.positions])

    def positions_at(self, sample: int) -> list[Position]:
        places = sample - self.first_sample
        if self.positions[0].readings[-1].joint_rows:
            return [position.after(places) for position in self.positions]
        counts = self.blend().counts(places)
        return [each.after(count) for each, count in zip(self.positions, counts, strict=True)]


@dataclass(frozen=True)
class Bookmark:
    """Where a run stands in its data."""

    step: int
    samples: int
    # What counts towards `train.epochs`, in rows of the stage's length, and `train.tokens`.
    counted_rows: int
    counted_tokens: int
    # The stage of the last row that was read.
    stage: Stage

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        stage = values["stage"]
        parts = {key: tuple(map(_position, stage[key])) for key in ("positions", "dropped")}
        weights = stage["weights"] and tuple(stage["weights"])
        fields: dict[str, Any] = values | {"stage": Stage(**stage | parts | {"weights": weights})}
        return cls(**fields)


def _position(values: dict[str, Any]) -> Position:
    readings = tuple(EpochReading(**reading) for reading in values["readings"])
    return Position(Extent(**values["source"]), values["stream"], values["epoch"], readings)
