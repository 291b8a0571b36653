"""Chooses what the page of one run shows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from launcher.files.metrics import is_metric_name
from launcher.report.charts import Line
from launcher.report.layers import layer_rows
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
from launcher.report.runs import Curve, Run
from launcher.units import count_text

BEST_COLOUR = 3
TASK_FIGURE = re.compile(r"val_(?P<metric>[^/]+?)(?P<ema>_ema)?/(?P<task>.+)")
MODEL_CHARTS = {
    "Multi-token prediction": [("mtp_loss", "loss")],
    "Indexer": [("indexer_loss", "loss")],
    "Balancing losses": [("balancing_loss", "by batch"), ("sequence_balancing_loss", "by sample")],
    "Experts' load": [("expert_load_max", "busiest"), ("expert_load_min", "idlest")],
}


def _logged_groups(run: Run) -> dict[str, list[tuple[str, str]]]:
    """What callbacks have logged as GROUP/NAME."""
    groups = defaultdict(list)
    for key in run.curves:
        group, slash, name = key.partition("/")
        if slash and is_metric_name(group) and group not in ("weight_norm", "update_norm"):
            groups[group].append((key, name))
    return groups


def _task_groups(run: Run, of_sources: set[str]) -> dict[str, list[tuple[str, str]]]:
    """The figures of train.tasks. The metrics `of_sources` have the same form of key."""
    groups = defaultdict(list)
    for key in run.curves:
        if (found := TASK_FIGURE.fullmatch(key)) and found["metric"] not in of_sources:
            groups[found["metric"]].append((key, found["task"] + ", EMA" * bool(found["ema"])))
    return groups


def _best_mark(run: Run, *keys: str) -> list[Line]:
    step, value = run.number("best_step"), run.number("best_value")
    if run.summary.get("best_metric") not in keys or step is None or value is None:
        return []
    point = Curve(np.array([step]), np.array([value]))
    return [Line(f"best, step {step:,.0f}", BEST_COLOUR, point, is_scatter=True, is_marked=True)]


def _described(run: Run) -> Iterator[str]:
    def named(*keys: str) -> str | None:
        values = (run.settings.get(key, "null") for key in keys)
        return next((value for value in values if value not in ("null", "none")), None)

    parts = {
        "model": named("model.path", "checkpoint.init_from", "model.name"),
        "finetune": named("finetune.name"),
        "dataset": named("dataset.path", "dataset.name"),
        "optimizer": named("optimizer.name"),
        "schedule": named("schedule.name"),
        "on": run.summary.get("device"),
        "a branch of": named("checkpoint.branch_from"),
    }
    return (f"{label} {text}" for label, text in parts.items() if text)


def run_content(run: Run) -> dict[str, Any]:
    run = replace(run, curves={key: run.from_step_zero(key) for key in run.curves})

    def lines(*choices: tuple[str, str]) -> list[Line]:
        return [
            Line(
                label,
                index % COLOURS,
                curve_of(run, key),
                dashed=key.partition("/")[0].endswith("_ema"),
            )
            for index, (key, label) in enumerate(choices)
            if key in run.curves
        ]

    def forms(name: str) -> list[Line]:
        return lines(
            (name, "training"),
            (f"val_{name}", "validation"),
            (f"val_{name}_ema", "validation, EMA"),
            (f"test_{name}", "test"),
            (f"test_{name}_ema", "test, EMA"),
        ) + _best_mark(run, f"val_{name}", f"val_{name}_ema")

    sources = [(key, key.partition("/")[2]) for key in run.curves if key.startswith("val_loss/")]
    groups = [("Loss", forms("loss"), False), ("Validation loss by source", lines(*sources), False)]
    names = dict.fromkeys([*metric_names([run]), "token_accuracy"])
    groups += [(name, forms(name), False) for name in names]
    groups += [
        (f"{metric} by task", lines(*keys) + _best_mark(run, *dict(keys)), False)
        for metric, keys in _task_groups(run, {"loss", *names}).items()
    ]
    groups += [(title, lines(*keys), False) for title, keys in _logged_groups(run).items()]
    groups += [(title, lines(*keys), False) for title, keys in MODEL_CHARTS.items()]
    groups += [(title, lines((key, key)), from_zero) for key, title, from_zero in PLAIN_CHARTS]
    groups += [("Seconds in a step", lines(*PHASES), True)]
    figures = [("Validation before", figure(run, "initial_val_loss", "{:#.5g}".format))]
    figures += [(label, figure(run, key, as_text)) for key, label, as_text in FIGURES]
    figures += [("Steps", steps_text(run)), ("Parameters", figure(run, "parameters", count_text))]
    figures += [
        (label, figure(run, key, "{:,.0f}".format))
        for key, label in (
            ("spikes", "Spikes"),
            ("skipped_steps", "Skipped steps"),
            ("restarts", "Restarts"),
        )
        if run.number(key)
    ]
    if run.number("trained_parameters") != run.number("parameters"):
        figures += [("Trained parameters", figure(run, "trained_parameters", count_text))]
    findings = []
    if (step := run.number("best_step")) and run.settings.get("checkpoint.keep_best") == "true":
        best = f"{run.summary.get('best_metric')} {figure(run, 'best_value', '{:#.5g}'.format)}"
        findings += [
            f"The best was {best}, at step {step:,.0f}. Its checkpoint is checkpoints/best."
        ]
    if run.summary.get("stopped_early"):
        findings += ["The run ended early, as the evaluations stopped improving."]
    return {
        "status": run.status,
        "error": run.error,
        "warnings": run.warnings,
        "subtitle": " · ".join(_described(run)),
        "findings": findings,
        "figures": [(label, text) for label, text in figures if text],
        "charts": step_charts(groups, [run]),
        "layers": layer_rows(run),
        "sources": [
            (name, count_text(tokens), f"{epochs:,.2f}") for name, tokens, epochs in run.sources
        ],
        "settings": by_section(run.settings),
    }
