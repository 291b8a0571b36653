"""The table of `logging.layer_stats`: a row for each layer, shaded where its gradient stood out."""

from dataclasses import dataclass

import numpy as np

from launcher.report.runs import Run

MOST_CELLS, RECENT_RECORDS = 60, 20
# A cell has its full colour at this many times the layer's recent median.
FULL_COLOUR_AT = 10.0


@dataclass(frozen=True)
class Cell:
    shade: float
    title: str


@dataclass(frozen=True)
class LayerRow:
    name: str
    # The median weight, gradient and update norms, and the update's share of the weight.
    figures: list[str]
    peak: float
    cells: list[Cell]


def layer_rows(run: Run) -> list[LayerRow]:
    layers = [key.partition("/")[2] for key in run.curves if key.startswith("grad_norm/")]
    if not layers:
        return []
    # A curve has only finite values, so a step that one layer lacks is where it had none.
    steps = np.unique(np.concatenate([run.curves[f"grad_norm/{name}"].steps for name in layers]))
    return [_row(run, name, steps) for name in layers]


def _row(run: Run, name: str, steps: np.ndarray) -> LayerRow:
    curve = run.curves[f"grad_norm/{name}"]
    values = np.full(len(steps), np.inf)
    values[np.searchsorted(steps, curve.steps)] = curve.values
    cells, peak = [], 1.0
    for part in np.array_split(np.arange(len(steps)), min(MOST_CELLS, len(steps))):
        # Not the whole run's median, against which the first steps would always stand out.
        earlier = curve.values[: np.searchsorted(curve.steps, steps[part[0]])][-RECENT_RECORDS:]
        worst = part[values[part].argmax()]
        times = values[worst] / (np.median(earlier) or 1.0) if len(earlier) else 1.0
        shade = np.log(np.clip(times, 1, FULL_COLOUR_AT)) / np.log(FULL_COLOUR_AT)
        cells.append(Cell(round(shade, 2), f"step {steps[worst]:,.0f}: {times:.3g}x"))
        peak = max(peak, float(times))
    curves = [run.curves.get(f"{kind}_norm/{name}") for kind in ("weight", "grad", "update")]
    norms = [None if each is None else float(np.median(each.values)) for each in curves]
    weight, _, update = norms
    share = update / weight if weight and update is not None else None
    figures = ["" if value is None else f"{value:#.3g}" for value in (*norms, share)]
    return LayerRow(name, figures, peak, cells)
