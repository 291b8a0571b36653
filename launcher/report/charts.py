"""Curves reduced to a few hundred points, and laid out for an SVG."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from launcher.report.runs import Curve
from launcher.units import count_text

WIDTH, HEIGHT = 560, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 544, 12, 252


@dataclass(frozen=True)
class Line:
    label: str
    colour: int
    curve: Curve
    dashed: bool = False
    job: int | None = None
    # The lowest and the highest value at each point, where those are known beforehand.
    band: tuple[np.ndarray, np.ndarray] | None = None
    is_scatter: bool = False
    # Its points get rings.
    is_marked: bool = False


@dataclass(frozen=True)
class Across:
    """The horizontal axis: steps from 0, or another quantity on a logarithmic scale."""

    label: str
    low: float
    high: float

    @classmethod
    def logarithmic(cls, label: str, lines: list[Line]) -> Self:
        places = np.concatenate([line.curve.steps for line in lines])
        return cls(label, float(places.min()) / 1.2, float(places.max()) * 1.2)

    def x(self, places: np.ndarray) -> list[float]:
        share = places / self.high
        if self.low:
            share = np.log(places / self.low) / math.log(self.high / self.low)
        return list(np.round(LEFT + share * (RIGHT - LEFT), 1).tolist())

    @property
    def ticks(self) -> list[float]:
        if self.low:
            return _logarithmic_ticks(self.low, self.high)
        return linear_ticks(0, self.high, smallest_gap=1)


@dataclass(frozen=True)
class Trace:
    """A line's mean, lowest and highest value over equal stretches of steps."""

    line: Line
    steps: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


@dataclass(frozen=True)
class Drawing:
    """One chart on one scale, in SVG coordinates."""

    logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    paths: list[str]
    bands: list[str]
    dots: list[list[tuple[float, float]]]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    traces: list[Trace]
    drawings: list[Drawing]
    across: Across

    @property
    def readings(self) -> dict[str, object]:
        """What the pointer shows."""
        lines = [
            {
                "label": trace.line.label,
                "colour": trace.line.colour,
                "job": trace.line.job,
                "steps": [float(f"{at:.4g}") if self.across.low else int(at) for at in trace.steps],
                "xs": self.across.x(trace.steps),
                "values": [float(f"{value:.5g}") for value in trace.means],
            }
            for trace in self.traces
        ]
        return {"top": TOP, "bottom": BOTTOM, "across": self.across.label, "lines": lines}


def reduce(line: Line, most_points: int) -> Trace:
    steps, values = line.curve.steps, line.curve.values
    if len(steps) <= most_points:
        return Trace(line, steps, values, *(line.band or (values, values)))
    # The first point stands alone: the loss that a run started from is worth seeing.
    edges = np.concatenate(([0], np.linspace(1, len(steps), most_points).astype(int)))
    starts, counts = edges[:-1], np.diff(edges)
    return Trace(
        line,
        steps[edges[1:] - 1],
        np.add.reduceat(values, starts) / counts,
        np.minimum.reduceat(values, starts),
        np.maximum.reduceat(values, starts),
    )


def make_chart(
    title: str, lines: list[Line], last_step: float, *, bands: bool, from_zero: bool = False
) -> Chart:
    most_points = max(60, min(250, 6000 // len(lines)))
    # A job that ended early gets fewer points, so that all lines are equally smooth.
    traces = [
        reduce(line, max(20, int(most_points * line.curve.steps[-1] / last_step))) for line in lines
    ]
    return _chart(title, traces, Across("step", 0, last_step), bands, from_zero)


def logarithmic_chart(title: str, lines: list[Line], label: str) -> Chart:
    """Against a rate or a size, which the curves have in the place of steps."""
    traces = [reduce(line, len(line.curve.steps)) for line in lines]
    return _chart(title, traces, Across.logarithmic(label, lines), bands=True, from_zero=False)


def _chart(title: str, traces: list[Trace], across: Across, bands: bool, from_zero: bool) -> Chart:
    low = min(float((trace.lows if bands else trace.means).min()) for trace in traces)
    high = max(float((trace.highs if bands else trace.means).max()) for trace in traces)
    drawings = [_draw(traces, across, min(low, 0) if from_zero else low, high, False, bands)]
    if low > 0 and high > 2 * low:
        drawings.append(_draw(traces, across, low, high, True, bands))
        # One job that blew up would flatten all the others.
        if high > 100 * low and not from_zero:
            drawings.reverse()
    note = ""
    if any(len(trace.steps) < len(trace.line.curve.steps) for trace in traces):
        note = "mean and range of nearby steps" if bands else "mean of nearby steps"
    return Chart(title, note, traces, drawings, across)


def linear_ticks(low: float, high: float, smallest_gap: float = 0.0) -> list[float]:
    rough = (high - low) / 8
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = max(smallest_gap, next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough))
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for factors in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)):
        ticks = [n * 10.0**power for power in powers for n in factors]
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(ticks) <= 8:
            return ticks
    return ticks[:: math.ceil(len(ticks) / 7)]


def _tick_text(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e12:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return count_text(value).replace(".0", "") if value >= 1e4 else f"{value:.6g}"


def _draw(
    traces: list[Trace], across: Across, low: float, high: float, logarithmic: bool, bands: bool
) -> Drawing:
    scale = np.log10 if logarithmic else np.asarray
    bottom, top = float(scale(low)), float(scale(high))
    margin = max(top - bottom, abs(top) * 0.01) * 0.04 or 1.0
    bottom, top = bottom if low == 0 else bottom - margin, top + margin
    ticks = _logarithmic_ticks(low, high) if logarithmic else linear_ticks(bottom, top)

    def y(values: np.ndarray) -> list[float]:
        share = (scale(values) - bottom) / (top - bottom)
        return list(np.round(BOTTOM - share * (BOTTOM - TOP), 1).tolist())

    def points(steps: np.ndarray, values: np.ndarray) -> list[tuple[float, float]]:
        return list(zip(across.x(steps), y(values), strict=True))

    def outline(corners: list[tuple[float, float]]) -> str:
        return " ".join(f"{across:g},{down:g}" for across, down in corners)

    steps = across.ticks
    return Drawing(
        logarithmic,
        x_ticks=list(zip(across.x(np.array(steps)), map(_tick_text, steps), strict=True)),
        y_ticks=list(zip(y(np.array(ticks)), map(_tick_text, ticks), strict=True)),
        paths=[
            "" if trace.line.is_scatter else outline(points(trace.steps, trace.means))
            for trace in traces
        ],
        bands=[
            outline(points(trace.steps, trace.highs) + points(trace.steps, trace.lows)[::-1])
            if bands and trace.lows is not trace.highs
            else ""
            for trace in traces
        ],
        dots=[
            points(trace.steps, trace.means)
            if len(trace.steps) <= 12 or trace.line.is_scatter
            else []
            for trace in traces
        ],
    )
