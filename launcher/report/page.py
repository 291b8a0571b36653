"""Chooses what the report shows, and fills the template."""

import base64
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from launcher.checkpoint.run_folder import is_sweep
from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.files.metrics import is_metric_name
from launcher.report import charts
from launcher.report.charts import Chart, Line, make_chart
from launcher.report.layers import layer_rows
from launcher.report.ranking import ranked
from launcher.report.runs import Curve, Run, differing_keys, read_run, read_sweep
from launcher.units import count_text, duration_text

ASSETS = Path(__file__).parent
COLOURS = 10  # as many as page.css defines

# Key, title, and whether the axis starts at zero.
MODEL_CHARTS = {
    "Multi-token prediction": [("mtp_loss", "loss")],
    "Indexer": [("indexer_loss", "loss")],
    "Balancing losses": [("balancing_loss", "by batch"), ("sequence_balancing_loss", "by sample")],
    "Experts' load": [("expert_load_max", "busiest"), ("expert_load_min", "idlest")],
}
PHASES = (("data_seconds", "data"), ("passes_seconds", "passes"), ("update_seconds", "update"))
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
    ("val_loss", "Validation loss", "{:#.5g}".format),
    ("val_loss_ema", "Validation, EMA", "{:#.5g}".format),
    ("val_reward_margin", "Validation margin", "{:#.4g}".format),
    ("val_reward_accuracy", "Validation accuracy", "{:.1%}".format),
    ("test_loss", "Test loss", "{:#.5g}".format),
    ("loss", "Training loss", "{:#.5g}".format),
    ("tokens_per_s", "Tokens/s", count_text),
    ("seconds", "Time", duration_text),
)


def write_page(folder: Path, output: Path) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder")
    try:
        if is_sweep(folder) and (jobs := read_sweep(folder)):
            content = _sweep_content(jobs)
        elif (folder / "metrics.jsonl").exists() or (folder / "config.yaml").exists():
            content = _run_content(read_run(folder))
        else:
            raise UserError(f"{folder}: not a run or a sweep: it has no metrics.jsonl and no jobs")
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from error
    script = (ASSETS / "page.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        title=folder.resolve().name,
        frame=charts,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **content,
    )
    try:
        # A file name need not be valid UTF-8.
        write_atomically(output, page.encode(errors="replace").decode())
    except OSError as error:
        raise UserError(f"{output}: can't be written: {error.strerror}") from error
    return output


def _figure(run: Run, key: str, as_text: Any) -> str:
    value = run.number(key)
    return "" if value is None else str(as_text(value))


def _steps_text(run: Run) -> str:
    total = run.number("total_steps") or run.settings.get("train.steps", "")
    return f"{run.step:,} / {int(total):,}" if str(total).isdecimal() else f"{run.step:,}"


def _by_section(settings: dict[str, str]) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if value not in ("null", "[]"):
            sections[section if dot else "top level"][name or key] = value
    return sections


def _charts(groups: list[tuple[str, list[Line], bool]], runs: list[Run]) -> list[Chart]:
    last_step = max(1, *(run.step for run in runs))
    return [
        make_chart(title, lines, last_step, bands=len(runs) == 1, from_zero=from_zero)
        for title, lines, from_zero in groups
        if lines
    ]


def _curve(run: Run, key: str) -> Curve:
    """In the unit that its chart names."""
    curve = run.curves[key]
    return Curve(curve.steps, curve.values / 2**30) if key == "peak_memory_bytes" else curve


def _metric_names(runs: list[Run]) -> list[str]:
    """The objective's own metrics."""
    return list(dict.fromkeys(key for run in runs for key in run.curves if is_metric_name(key)))


def _logged_groups(run: Run) -> dict[str, list[tuple[str, str]]]:
    """What callbacks have logged as GROUP/NAME."""
    groups = defaultdict(list)
    for key in run.curves:
        group, slash, name = key.partition("/")
        if slash and is_metric_name(group) and group not in ("weight_norm", "update_norm"):
            groups[group].append((key, name))
    return groups


def _run_content(run: Run) -> dict[str, Any]:
    def lines(*choices: tuple[str, str]) -> list[Line]:
        return [
            Line(label, index % COLOURS, _curve(run, key), dashed=key.endswith("_ema"))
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
    groups += [(name, forms(name), False) for name in _metric_names([run])]
    groups += [(title, lines(*keys), False) for title, keys in _logged_groups(run).items()]
    groups += [(title, lines(*keys), False) for title, keys in MODEL_CHARTS.items()]
    groups += [(title, lines((key, key)), from_zero) for key, title, from_zero in PLAIN_CHARTS]
    groups += [("Seconds in a step", lines(*PHASES), True)]
    figures = [("Validation before", _figure(run, "initial_val_loss", "{:#.5g}".format))]
    figures += [(label, _figure(run, key, as_text)) for key, label, as_text in FIGURES]
    figures += [("Steps", _steps_text(run)), ("Parameters", _figure(run, "parameters", count_text))]
    figures += [
        (label, _figure(run, key, "{:,.0f}".format))
        for key, label in (("spikes", "Spikes"), ("skipped_steps", "Skipped steps"))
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
        "charts": _charts(groups, [run]),
        "table": None,
        "layers": layer_rows(run),
        "sources": [
            (name, count_text(tokens), f"{epochs:,.2f}") for name, tokens, epochs in run.sources
        ],
        "settings": _by_section(run.settings),
    }


def _sweep_content(runs: list[Run]) -> dict[str, Any]:
    validated = any(run.number("val_loss") is not None for run in runs)

    def lines(key: str, suffix: str = "") -> list[Line]:
        return [
            Line(f"job {run.name}{suffix}", job % COLOURS, _curve(run, key), bool(suffix), job)
            for job, run in enumerate(runs)
            if key in run.curves
        ]

    keys = differing_keys(runs)
    columns = [
        figure for figure in FIGURES if any(run.number(figure[0]) is not None for run in runs)
    ]
    rows = ranked(
        {
            "job": job,
            "colour": job % COLOURS,
            "run": run,
            "status": run.status,
            **{key: run.number(key) for key in ("val_loss", "loss")},
            "settings": [run.settings.get(key, "") for key in keys],
            "figures": [_figure(run, key, as_text) for key, _, as_text in columns],
            "steps": _steps_text(run),
        }
        for job, run in enumerate(runs)
    )
    groups = [
        ("Validation loss", lines("val_loss") + lines("val_loss_ema", ", EMA"), False),
        ("Training loss", lines("loss"), False),
        *(
            (key, lines(key), False)
            for name in _metric_names(runs)
            for key in (f"val_{name}", name)
        ),
        *((title, lines(key), from_zero) for key, title, from_zero in PLAIN_CHARTS),
        *((f"Seconds in a step: {label}", lines(key), True) for key, label in PHASES),
    ]
    finished = sum(run.status == "finished" for run in runs)
    ranking = "validation loss" if validated else "training loss, as there is no validation"
    shared = {
        key: value
        for run in runs
        for key, value in run.settings.items()
        if key not in keys and key != "run_dir"
    }
    return {
        "status": None,
        "error": None,
        "warnings": [f"Job {run.name}: {text}" for run in runs for text in run.warnings],
        "subtitle": f"Sweep · {finished} of {len(runs)} jobs finished · ranked by {ranking}",
        "figures": [],
        "sources": [],
        "layers": [],
        "charts": _charts(groups, runs),
        "table": {"keys": keys, "labels": [label for _, label, _ in columns], "rows": rows},
        "settings": _by_section(shared),
    }
