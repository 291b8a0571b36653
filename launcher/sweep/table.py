"""The ranking at the end of a sweep: a table for the terminal, and sweep.csv."""

import csv
import io
from collections import defaultdict
from typing import Any

from launcher.checkpoint.run_folder import read_summary
from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.hiding import HIDDEN
from launcher.options.values import show_value
from launcher.report.comparing.axes import Typed, settings_by_run
from launcher.report.comparing.cross_entropy import by_cross_entropy, differ_in_distillation
from launcher.report.comparing.study import Study, Table
from launcher.report.ranking import ranked
from launcher.report.runs import read_run
from launcher.report.terminal import print_lines, print_table
from launcher.store.manifest import checkpoint_folders
from launcher.sweep.folder import SweepFolder, SweepJob

CSV_NAME = "sweep.csv"
RESULT_KEYS = (
    "val_loss",
    "val_loss_ema",
    "test_loss",
    "loss",
    "step",
    "tokens_per_s",
    "seconds",
    "parameters",
    "flops",
    "best_val_loss",
    "best_step",
)
COST_KEYS = ("target_loss", "tokens_to_target", "seconds_to_target")
SHOWN_FORMATS = {"val_loss": ".4f", "val_loss_ema": ".4f", "loss": ".4f", "step": "d"}
SHOWN_FORMATS |= {"best_val_loss": ".4f", "best_step": "d"}

Row = dict[str, Any]


def ranked_rows(sweep: SweepFolder) -> list[Row]:
    jobs = sorted(sweep.jobs(), key=lambda job: job.number)
    _number_hidden_values(sweep, jobs)
    settings = settings_by_run([Typed(job.overrides, job.config) for job in jobs])
    rows = [_row(sweep, job, own) for job, own in zip(jobs, settings, strict=True)]
    if differ_in_distillation(job.config for job in jobs):
        for row in rows:
            summary = by_cross_entropy(read_run(sweep.folder_of(row["job"]))).summary
            row |= {key: summary.get(key) for key in RESULT_KEYS}
    return ranked(rows)


def with_costs(rows: list[Row], study: Study) -> list[Row]:
    """The rows, with what each job took to reach the loss that the study compares them at."""
    costs = {int(run.name): study.cost(run) or (None, None) for run in study.runs}
    return [
        row | dict(zip(COST_KEYS, (study.target, *costs[row["job"]]), strict=True)) for row in rows
    ]


def _number_hidden_values(sweep: SweepFolder, jobs: list[SweepJob]) -> None:
    """In the order of the jobs, so that the table can tell them apart."""
    seen: dict[str, dict[str, int]] = defaultdict(dict)
    for job in jobs:
        shown = job.config.get("env", {})
        for name, value in sweep.variables_of(job).items() if HIDDEN in shown.values() else ():
            if shown.get(name) == HIDDEN:
                shown[name] = f"(hidden {seen[name].setdefault(value, len(seen[name]) + 1)})"


def _row(sweep: SweepFolder, job: SweepJob, settings: Row) -> Row:
    folder, summary, error = sweep.folder_of(job.number), {}, job.error
    try:
        summary = read_summary(folder)
    except UserError as damage:
        error = error or str(damage)
    unfinished = "unfinished" if checkpoint_folders(folder) else "not run"
    status = summary.get("status", unfinished)
    if job.is_pruned and status != "finished":
        status = "pruned"
    return {
        "job": job.number,
        "status": "failed" if error else status,
        **{key: summary.get(key) for key in RESULT_KEYS},
        **settings,
        "run_dir": str(folder),
        "error": error and _last_words(error),
    }


def _last_words(message: str) -> str:
    lines = message.splitlines()
    return lines[-1] if "Traceback (most recent call last):" in lines else lines[0]


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = value if isinstance(value, str) else show_value(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def write_csv(sweep: SweepFolder, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(csv_cell, rows[0]))
    writer.writerows(map(csv_cell, row.values()) for row in rows)
    write_atomically(sweep.path / CSV_NAME, text.getvalue())


def print_jobs(rows: list[Row]) -> None:
    hidden = {*RESULT_KEYS, *COST_KEYS, "run_dir", "error"} - set(SHOWN_FORMATS)
    if all(row["best_val_loss"] is None for row in rows):
        hidden.add("best_step")  # No checkpoint of that step is kept.
    columns = [k for k in rows[0] if k not in hidden and any(row[k] is not None for row in rows)]
    texts = [[_shown(key, row[key]) for key in columns] for row in rows]
    numbers = ("rank", "job", *SHOWN_FORMATS)
    print_table(
        Table("", columns, texts, [i for i, key in enumerate(columns) if key not in numbers])
    )
    if any(row["rank"] and row["val_loss"] is None for row in rows):
        print_lines(["Jobs that were not evaluated are ranked on their training loss."])
    print_lines(f"job {row['job']}: {row['error']}" for row in rows if row["error"])


def _shown(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float) or key in SHOWN_FORMATS:
        return format(value, SHOWN_FORMATS.get(key, ".4g"))
    return show_value(value)
