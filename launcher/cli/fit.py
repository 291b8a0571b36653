"""Fit a scaling law to finished runs, draw it, and predict a larger run's loss.

For each size of model and data it takes the best settings, and the mean loss
over their seeds. The recipe experiment=ladder trains a set of such runs.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.cli.arguments import command_parser, number_argument
from launcher.errors import UserError
from launcher.report.charts import Chart, Line, logarithmic_chart
from launcher.report.comparing.scaling import CONFIDENCE, Law
from launcher.report.comparing.study import Table, have_other_data
from launcher.report.comparing.trials import Trial, grouped, trials_of
from launcher.report.page import render
from launcher.report.parts import COLOURS
from launcher.report.runs import Curve, read_runs
from launcher.report.terminal import print_lines, print_table
from launcher.units import count_text

POINTS_IN_CURVE = 30


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float
    run_dir: str

    @classmethod
    def of(cls, trial: Trial) -> "Point":
        run = trial.finished[0]
        # A summary of release 0.1 has only the speed and the time.
        spent = (run.number("tokens_per_s") or 0) * (run.number("seconds") or 0)
        tokens = run.number("trained_tokens") or round(spent)
        if not tokens or not (parameters := run.number("parameters")) or trial.mean <= 0:
            raise UserError(
                f"fit: {run.name} lacks a parameter count, a token count or a loss above 0"
            )
        return cls(parameters, tokens, trial.mean, run.name)


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "fit",
        __doc__,
        "SWEEP... [--predict PARAMETERS TOKENS] [-o FILE] [--json]",
        example="runs/ladder --predict 4e5 1.3e6",
    )
    add = parser.add_argument
    add("sweeps", nargs="+", type=Path, metavar="SWEEP", help="the folder of a sweep or of a run")
    count = number_argument(float, "a count such as 7e9", lambda value: 1 <= value < math.inf)
    add(
        "--predict",
        nargs=2,
        type=count,
        metavar=("PARAMETERS", "TOKENS"),
        help="predict the loss of a model of this size after so many tokens, with an interval",
    )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the page to write (default: fit.html in the first folder)",
    )
    add(
        "--json",
        action="store_true",
        help="print one JSON object, with law, points, predicted_loss, low and high",
    )
    return parser


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    folders = [folder.expanduser() for folder in options.sweeps]
    points = _points(folders)
    law = Law.fit(np.array([point[:2] for point in points]), np.array([p.loss for p in points]))
    predicted = law.predict(*options.predict) if options.predict else None

    findings = [_formula(law)]
    if predicted is not None:
        parameters, tokens = map(count_text, options.predict)
        findings.append(
            f"At {parameters} parameters and {tokens} tokens it predicts {predicted.loss:.4f}, "
            f"from {predicted.low:.4f} to {predicted.high:.4f} ({CONFIDENCE:.0%} interval)."
        )
    table = _table(points, law)
    content: dict[str, Any] = {"findings": findings, "tables": [table]}
    content |= {
        "subtitle": f"{len(points)} sizes",
        "charts": [_chart(points, law, options.predict)],
    }
    page = render("scaling law", content, (options.output or folders[0] / "fit.html").expanduser())
    if options.json:
        result = {
            "format_version": 1,
            "law": law.typical(),
            "points": [p._asdict() for p in points],
        }
        result |= dict(zip(("predicted_loss", "low", "high"), predicted or [None] * 3, strict=True))
        print(json.dumps(result, indent=2))
    else:
        print_table(table)
        print_lines(["", *findings, f"Wrote {page}."])
    return 0


def _points(folders: Sequence[Path]) -> list[Point]:
    runs = read_runs(folders)
    trials = [trial for trial in trials_of(runs) if trial.has_result] if runs else []
    if not trials:
        raise UserError("fit: no run has finished")
    if have_other_data([run for trial in trials for run in trial.finished]):
        raise UserError(
            "fit: the runs differ in their data or tokenizer, so one scaling law cannot fit them"
        )
    return sorted(group[0] for group in grouped(map(Point.of, trials), lambda point: point[:2]))


def _formula(law: Law) -> str:
    named = law.typical()
    terms = [
        f"{named[scale]:.4g} / {name}^{named[exponent]:.3f}"
        for name, scale, exponent in (("parameters", "A", "alpha"), ("tokens", "B", "beta"))
        if scale in named
    ]
    where = "" if law.across is None else ", with tokens and parameters related as in these runs"
    return f"The law is loss = {' + '.join([format(named['E'], '.4g'), *terms])}{where}."


def _table(points: Sequence[Point], law: Law) -> Table:
    rows = [
        [p.run_dir, *map(count_text, p[:2]), f"{p.loss:.4f}", f"{law.predict(*p[:2]).loss:.4f}"]
        for p in points
    ]
    return Table("Best run of each size", ["run", "parameters", "tokens", "loss", "law"], rows, [0])


def _sizes(points: Sequence[Point], wanted: Sequence[float] | None) -> list[Sequence[float]]:
    return [*(point[:2] for point in points), *filter(None, [wanted])]


def _chart(points: Sequence[Point], law: Law, wanted: Sequence[float] | None) -> Chart:
    """Along the runs' line. If they have none, against the tokens, with a curve for each size."""
    axis = law.variables[-1]
    places = [size[axis] for size in _sizes(points, wanted)]
    span = np.geomspace(min(places), max(places), POINTS_IN_CURVE)
    lines = list(_lines(points, law, wanted, span, axis))
    label = ("parameters", "tokens")[axis]
    return logarithmic_chart(f"Loss against {label}", lines, label)


def _lines(
    points: Sequence[Point], law: Law, wanted: Sequence[float] | None, span: np.ndarray, axis: int
) -> Iterator[Line]:
    if law.across is not None:
        series = {"the law": ([law.on_line(at) for at in span], points)}
    else:
        sizes = dict.fromkeys(parameters for parameters, _ in _sizes(points, wanted))
        series = {
            f"{count_text(size)} parameters": (
                [np.array([size, at]) for at in span],
                [point for point in points if point.parameters == size],
            )
            for size in sizes
        }
    for index, (label, (along, measured)) in enumerate(series.items()):
        losses, lows, highs = np.array([law.predict(*size) for size in along]).T
        yield Line(label, index % COLOURS, Curve(span, losses), band=(lows, highs))
        if measured:
            curve = Curve(*np.array([(point[axis], point.loss) for point in measured]).T)
            yield Line("runs", index % COLOURS, curve, is_scatter=True)
