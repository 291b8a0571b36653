"""The ranking at the end of a sweep: a table for the terminal, and sweep.csv."""

import csv
import io
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from launcher.checkpoint.run_folder import read_summary
from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.hiding import HIDDEN
from launcher.options.values import get_key, show_value
from launcher.report.ranking import ranked
from launcher.store.manifest import checkpoint_folders
from launcher.sweep.folder import SweepFolder, SweepJob, differing_keys

CSV_NAME = "sweep.csv"
RESULT_KEYS = ("val_loss", "val_loss_ema", "test_loss", "loss", "step", "tokens_per_s", "seconds")
SHOWN_FORMATS = {"val_loss": ".4f", "val_loss_ema": ".4f", "loss": ".4f", "step": "d"}

Row = dict[str, Any]


def ranked_rows(sweep: SweepFolder) -> list[Row]:
    jobs = sweep.jobs()
    _number_hidden_values(sweep, jobs)
    keys = _setting_keys(jobs)
    return ranked(_row(sweep, job, keys) for job in sorted(jobs, key=lambda job: job.number))


def _number_hidden_values(sweep: SweepFolder, jobs: list[SweepJob]) -> None:
    """In the order of the jobs, so that the table can tell them apart."""
    seen: dict[str, dict[str, int]] = defaultdict(dict)
    for job in jobs:
        shown = job.config.get("env", {})
        for name, value in sweep.variables_of(job).items() if HIDDEN in shown.values() else ():
            if shown.get(name) == HIDDEN:
                shown[name] = f"(hidden {seen[name].setdefault(value, len(seen[name]) + 1)})"


def _given(job: SweepJob) -> dict[str, str]:
    pairs = (line.partition("=") for line in job.overrides)
    return {key.lstrip("+~"): value.strip("'") for key, _, value in pairs}


def _setting_keys(jobs: list[SweepJob]) -> list[str]:
    """The overrides that tell the jobs apart, and any other key that is needed to."""
    given = dict.fromkeys(key for job in jobs for key in _given(job) if key != "run_dir")
    keys = [key for key in given if len({repr(_setting(job, key)) for job in jobs}) > 1]

    def distinct(keys: list[str]) -> int:
        return len({repr([_setting(job, key) for key in keys]) for job in jobs})

    for key in differing_keys(jobs):
        if distinct(keys) == len(jobs):
            break
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return keys


def _setting(job: SweepJob, key: str) -> Any:
    value = get_key(job.config, key)
    if value is None or isinstance(value, dict):
        return _given(job).get(key, value and value.get("name"))
    return value


def _row(sweep: SweepFolder, job: SweepJob, keys: list[str]) -> Row:
    folder, summary, error = sweep.folder_of(job.number), {}, job.error
    try:
        summary = read_summary(folder)
    except UserError as damage:
        error = error or str(damage)
    unfinished = "unfinished" if checkpoint_folders(folder) else "not run"
    return {
        "job": job.number,
        "status": "failed" if error else summary.get("status", unfinished),
        **{key: summary.get(key) for key in RESULT_KEYS},
        **{key: _setting(job, key) for key in keys},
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


def print_table(rows: list[Row]) -> None:
    hidden = {*RESULT_KEYS, "run_dir", "error"} - set(SHOWN_FORMATS)
    columns = [k for k in rows[0] if k not in hidden and any(row[k] is not None for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for key in columns:
        is_number = key in ("rank", "job", *SHOWN_FORMATS)
        table.add_column(Text(key), justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_shown(key, row[key])) for key in columns))
    console = Console(width=None if sys.stdout.isatty() else 1000, highlight=False)
    with suppress(BrokenPipeError):
        console.print(table)
        if any(row["rank"] and row["val_loss"] is None for row in rows):
            print("Jobs that were not evaluated are ranked on their training loss.")
        for row in rows:
            if row["error"]:
                print(f"job {row['job']}: {row['error']}")


def _shown(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float) or key in SHOWN_FORMATS:
        return format(value, SHOWN_FORMATS.get(key, ".4g"))
    return show_value(value)
