"""Chooses what the page of one run shows."""

from collections import defaultdict
from typing import Any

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
from launcher.report.runs import Run
from launcher.units import count_text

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


def run_content(run: Run) -> dict[str, Any]:
    def lines(*choices: tuple[str, str]) -> list[Line]:
        return [
            Line(label, index % COLOURS, curve_of(run, key), dashed=key.endswith("_ema"))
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
        )

    sources = [(key, key.partition("/")[2]) for key in run.curves if key.startswith("val_loss/")]
    groups = [("Loss", forms("loss"), False), ("Validation loss by source", lines(*sources), False)]
    groups += [(name, forms(name), False) for name in metric_names([run])]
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
    described = [
        f"{section} {run.settings[f'{section}.name']}"
        for section in ("model", "dataset", "optimizer", "schedule")
        if f"{section}.name" in run.settings
    ]
    if run.summary.get("device"):
        described.append(f"on {run.summary['device']}")
    if (parent := run.settings.get("checkpoint.branch_from", "null")) != "null":
        described.append(f"a branch of {parent}")
    return {
        "status": run.status,
        "error": run.error,
        "warnings": run.warnings,
        "subtitle": " · ".join(described),
        "figures": [(label, text) for label, text in figures if text],
        "charts": step_charts(groups, [run]),
        "layers": layer_rows(run),
        "sources": [
            (name, count_text(tokens), f"{epochs:,.2f}") for name, tokens, epochs in run.sources
        ],
        "settings": by_section(run.settings),
    }
