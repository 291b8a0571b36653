"""What the page of one run and the page of several have in common."""

from collections import defaultdict
from typing import Any

from launcher.files.metrics import is_metric_name
from launcher.report.charts import Chart, Line, make_chart
from launcher.report.runs import Curve, Run
from launcher.units import count_text, duration_text

COLOURS = 10  # as many as page.css defines

PHASES = (("data_seconds", "data"), ("passes_seconds", "passes"), ("update_seconds", "update"))
# Key, title, and whether the axis starts at zero.
PLAIN_CHARTS = (
    ("lr", "Learning rate", True),
    ("grad_norm", "Gradient norm", False),
    ("global_batch_size", "Global batch size", True),
    ("tokens_per_s", "Tokens per second", True),
    ("tflops", "TFLOP/s", True),
    ("mfu", "Model FLOPs utilisation", True),
    ("peak_memory_bytes", "Peak memory, GiB", True),
    ("loss_scale", "Loss scale", False),
)
FIGURES = (
    ("best_val_loss", "Best checkpoint's loss", "{:#.5g}".format),
    ("val_loss", "Validation loss", "{:#.5g}".format),
    ("val_loss_ema", "Validation, EMA", "{:#.5g}".format),
    ("val_reward_margin", "Validation margin", "{:#.4g}".format),
    ("val_reward_accuracy", "Validation accuracy", "{:.1%}".format),
    ("test_loss", "Test loss", "{:#.5g}".format),
    ("loss", "Training loss", "{:#.5g}".format),
    ("tokens_per_s", "Tokens/s", count_text),
    ("seconds", "Time", duration_text),
)


def figure(run: Run, key: str, as_text: Any) -> str:
    value = run.number(key)
    return "" if value is None else str(as_text(value))


def steps_text(run: Run) -> str:
    total = run.number("total_steps") or run.settings.get("train.steps", "")
    return f"{run.step:,} / {int(total):,}" if str(total).isdecimal() else f"{run.step:,}"


def by_section(settings: dict[str, str]) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if value not in ("null", "[]"):
            sections[section if dot else "top level"][name or key] = value
    return sections


def step_charts(groups: list[tuple[str, list[Line], bool]], runs: list[Run]) -> list[Chart]:
    last_step = max(1, *(run.step for run in runs))
    return [
        make_chart(title, lines, last_step, bands=len(runs) == 1, from_zero=from_zero)
        for title, lines, from_zero in groups
        if lines
    ]


def curve_of(run: Run, key: str) -> Curve:
    """In the unit that its chart names."""
    curve = run.curves[key]
    return Curve(curve.steps, curve.values / 2**30) if key == "peak_memory_bytes" else curve


def metric_names(runs: list[Run]) -> list[str]:
    """The objective's own metrics."""
    return list(dict.fromkeys(key for run in runs for key in run.curves if is_metric_name(key)))
