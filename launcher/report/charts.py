"""Curves reduced to a few hundred points, and laid out for an SVG."""

import math
from dataclasses import dataclass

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
    last_step: float

    @property
    def readings(self) -> dict[str, object]:
        """What the pointer shows."""
        lines = [
            {
                "label": trace.line.label,
                "colour": trace.line.colour,
                "job": trace.line.job,
                "steps": trace.steps.astype(int).tolist(),
                "values": [float(f"{value:.5g}") for value in trace.means],
            }
            for trace in self.traces
        ]
        frame = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
        return {**frame, "lastStep": self.last_step, "lines": lines}


def reduce(line: Line, most_points: int) -> Trace:
    steps, values = line.curve.steps, line.curve.values
    if len(steps) <= most_points:
        return Trace(line, steps, values, values, values)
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
    low = min(float((trace.lows if bands else trace.means).min()) for trace in traces)
    high = max(float((trace.highs if bands else trace.means).max()) for trace in traces)
    drawings = [_draw(traces, last_step, min(low, 0) if from_zero else low, high, False, bands)]
    if low > 0 and high > 2 * low:
        drawings.append(_draw(traces, last_step, low, high, True, bands))
        # One job that blew up would flatten all the others.
        if high > 100 * low and not from_zero:
            drawings.reverse()
    note = ""
    if any(len(trace.steps) < len(trace.line.curve.steps) for trace in traces):
        note = "mean and range of nearby steps" if bands else "mean of nearby steps"
    return Chart(title, note, traces, drawings, last_step)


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
    traces: list[Trace], last_step: float, low: float, high: float, logarithmic: bool, bands: bool
) -> Drawing:
    scale = np.log10 if logarithmic else np.asarray
    bottom, top = float(scale(low)), float(scale(high))
    margin = max(top - bottom, abs(top) * 0.01) * 0.04 or 1.0
    bottom, top = bottom if low == 0 else bottom - margin, top + margin
    ticks = _logarithmic_ticks(low, high) if logarithmic else linear_ticks(bottom, top)

    def x(steps: np.ndarray) -> list[float]:
        return list(np.round(LEFT + steps / last_step * (RIGHT - LEFT), 1).tolist())

    def y(values: np.ndarray) -> list[float]:
        share = (scale(values) - bottom) / (top - bottom)
        return list(np.round(BOTTOM - share * (BOTTOM - TOP), 1).tolist())

    def points(steps: np.ndarray, values: np.ndarray) -> list[tuple[float, float]]:
        return list(zip(x(steps), y(values), strict=True))

    def outline(corners: list[tuple[float, float]]) -> str:
        return " ".join(f"{across:g},{down:g}" for across, down in corners)

    steps = linear_ticks(0, last_step, smallest_gap=1)
    return Drawing(
        logarithmic,
        x_ticks=list(zip(x(np.array(steps)), map(_tick_text, steps), strict=True)),
        y_ticks=list(zip(y(np.array(ticks)), map(_tick_text, ticks), strict=True)),
        paths=[outline(points(trace.steps, trace.means)) for trace in traces],
        bands=[
            outline(points(trace.steps, trace.highs) + points(trace.steps, trace.lows)[::-1])
            if bands and trace.lows is not trace.highs
            else ""
            for trace in traces
        ],
        dots=[
            points(trace.steps, trace.means) if len(trace.steps) <= 12 else [] for trace in traces
        ],
    )
