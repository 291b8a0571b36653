"""Chooses what the page of a sweep or of a comparison shows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.errors import first_few
from launcher.options.values import show_value
from launcher.report.charts import Chart, Line, logarithmic_chart
from launcher.report.comparing.axes import Typed, differing_keys, settings_by_run
from launcher.report.comparing.costs import loss_curve
from launcher.report.comparing.study import Study
from launcher.report.comparing.trials import Trial, overrides_text
from launcher.report.parts import (
    COLOURS,
    FIGURES,
    PHASES,
    PLAIN_CHARTS,
    by_section,
    curve_of,
    figure,
    metric_names,
    step_charts,
    steps_text,
)
from launcher.report.ranking import RANKING_KEYS, ranked
from launcher.report.runs import Curve, Run
from launcher.units import count_text

SIZES = (("parameters", "Parameters", count_text), ("flops", "FLOPs", "{:.2e}".format))
MOST_WARNINGS = 3


def runs_content(study: Study) -> dict[str, Any]:
    runs, noun = list(study.runs), "Job" if study.is_sweep else "Run"

    def lines(key: str, suffix: str = "") -> list[Line]:
        return [
            Line(
                f"{noun.lower()} {run.name}{suffix}",
                job % COLOURS,
                curve_of(run, key),
                bool(suffix),
                job,
            )
            for job, run in enumerate(runs)
            if key in run.curves
        ]

    differing = [
        key for key in differing_keys([run.config for run in runs]) if _needs_column(key, runs)
    ]
    settings = settings_by_run([Typed(run.overrides, run.config) for run in runs])
    others = [key for key in differing if key not in settings[0]]
    columns = [
        column
        for column in (*FIGURES, *SIZES)
        if any(run.number(column[0]) is not None for run in runs)
    ]
    rows = ranked(
        {
            "job": job,
            "colour": job % COLOURS,
            "run": run,
            "status": run.status,
            **{key: run.number(key) for key in RANKING_KEYS},
            "settings": [
                "" if value is None else show_value(value) for value in settings[job].values()
            ],
            "figures": [figure(run, key, as_text) for key, _, as_text in columns],
            "steps": steps_text(run),
            "others": [run.settings.get(key, "") for key in others],
        }
        for job, run in enumerate(runs)
    )
    groups = [
        ("Validation loss", lines("val_loss") + lines("val_loss_ema", ", EMA"), False),
        ("Training loss", lines("loss"), False),
        *((key, lines(key), False) for name in metric_names(runs) for key in (f"val_{name}", name)),
        *((title, lines(key), from_zero) for key, title, from_zero in PLAIN_CHARTS),
        *((f"Seconds in a step: {label}", lines(key), True) for key, label in PHASES),
    ]
    finished = sum(run.status == "finished" for run in runs)
    ranking = (
        "validation loss"
        if study.measure == "val_loss"
        else "training loss, as there is no validation"
    )
    shared = {
        key: value
        for run in runs
        for key, value in run.settings.items()
        if key not in differing and key != "run_dir"
    }
    subtitle = f"{finished} of {len(runs)} {noun.lower()}s finished · ranked by {ranking}"
    labels = [label for _, label, _ in columns]
    if any(map(study.cost, runs)):
        labels += [f"{what} to {study.target:.4f}" for what in ("Tokens", "Time")]
        for row in rows:
            row["figures"] += cost.texts if (cost := study.cost(row["run"])) else ("", "")
    return {
        "warnings": _warnings(runs, noun),
        "subtitle": "Sweep · " * study.is_sweep + subtitle,
        "findings": study.findings,
        "tables": study.tables[::-1],
        "charts": [*_tuning_charts(study), *step_charts(groups, runs)],
        "table": {
            "noun": noun,
            "keys": list(settings[0]),
            "others": others,
            "labels": labels,
            "rows": rows,
        },
        "settings": by_section(shared),
    }


def _needs_column(key: str, runs: Sequence[Run]) -> bool:
    """One optimizer's or schedule's own key does only if it varies among the runs that have it."""
    values = {run.settings[key] for run in runs if key in run.settings}
    return len(values) > 1 or not key.startswith(("optimizer.", "schedule."))


def _warnings(runs: Sequence[Run], noun: str) -> list[str]:
    names = defaultdict(list)
    for run in runs:
        for text in run.warnings:
            names[text].append(run.name)
    lines = [f"{noun} {first_few(found)}: {text}" for text, found in names.items()]
    if len(lines) > MOST_WARNINGS:
        lines[MOST_WARNINGS:] = [f"{len(lines) - MOST_WARNINGS} more are in the runs' own reports."]
    return lines


def _tuning_charts(study: Study) -> Iterator[Chart]:
    """The loss against each tuned number, at the best of the others. A band spans the seeds."""
    is_halved = any(run.status == "pruned" for run in study.runs)
    contests = [_at_first_rung(each) if is_halved else each for each in study.contests]
    for key in study.tuned:
        lines = []
        for index, contest in enumerate(contests):
            ranked_trials = [trial for trial in contest if trial.has_result]
            bests = list({trial.settings[key]: trial for trial in reversed(ranked_trials)}.values())
            label = overrides_text(contest[0].without(*study.tuned)) or study.measure
            lines += [_line_through(bests, key, label, index % COLOURS)] if bests else []
        if all(line.curve.steps[0] > 0 for line in lines) and any(
            len(line.curve.steps) > 1 for line in lines
        ):
            when = " at the first rung" * is_halved
            yield logarithmic_chart(f"{study.measure}{when} against {key}", lines, key)


def _at_first_rung(contest: Sequence[Trial]) -> list[Trial]:
    """As if all had ended where the first was pruned. Halving leaves one final loss to draw."""
    measure = contest[0].measure
    pruned = [run for trial in contest for run in trial.runs if run.status == "pruned"]
    share = min(
        (run.step / total for run in pruned if (total := run.number("total_steps"))), default=1.0
    )

    def ended(run: Run) -> Run:
        curve, total = loss_curve(run, measure), run.number("total_steps")
        if curve is None or not total or run.status not in ("finished", "pruned"):
            return run
        loss = float(np.interp(round(share * total), curve.steps, curve.values, left=np.nan))
        return replace(run, summary={"status": "finished", measure: loss}, curves={})

    trials = (replace(trial, runs=list(map(ended, trial.runs))) for trial in contest)
    return sorted(trials, key=lambda trial: trial.mean)


def _line_through(trials: Sequence[Trial], key: str, label: str, colour: int) -> Line:
    points = sorted((t.settings[key], t.mean, min(t.losses), max(t.losses)) for t in trials)
    places, means, lows, highs = np.array(points, float).T
    return Line(label, colour, Curve(places, means), band=(lows, highs))
