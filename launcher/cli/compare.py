"""Show how runs differ in their settings, code and data, and what each achieved.

It also writes an HTML page with the curves of all of them.
"""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.provenance import PROVENANCE_NAME
from launcher.checkpoint.run_folder import read_record
from launcher.cli.arguments import command_parser
from launcher.errors import UserError
from launcher.hiding import without_secrets
from launcher.options.values import Values, flatten, show_value
from launcher.report.comparing.study import Study, Table
from launcher.report.page import render
from launcher.report.runs import Run, read_runs
from launcher.report.several_runs import runs_content
from launcher.report.terminal import print_lines, print_study, print_table

RESULT_KEYS = (
    "val_loss",
    "best_val_loss",
    "val_loss_ema",
    "test_loss",
    "loss",
    "step",
    "parameters",
)
COST_KEYS = ("trained_tokens", "flops", "seconds")


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "compare", __doc__, "RUN RUN... [-o FILE] [--json]", example="runs/adamw runs/muon"
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's folder, or a sweep's, which stands for all its jobs",
    )
    add(
        "-o",
        "--output",
        type=Path,
        default="compare.html",
        metavar="FILE",
        help="the page to write (default: compare.html)",
    )
    add(
        "--json",
        action="store_true",
        help="print the differences and the results as one JSON object",
    )
    return parser


def main(arguments: list[str]) -> int:
    options = make_parser().parse_args(arguments)
    runs = read_runs([folder.expanduser() for folder in options.runs])
    if len(runs) < 2:
        raise UserError("compare: give at least two different runs")
    study = Study(runs, is_sweep=False)
    differences = {
        "settings": _differing(map(_settings, runs)),
        "code": _differing(map(_code, runs)),
        "data": _differing(run.summary.get("data_digests") or {} for run in runs),
    }
    tables = [_table(part, found, runs) for part, found in differences.items() if found]
    content = runs_content(study)
    content["tables"] = [*content["tables"], *tables]
    page = render("comparison", content, options.output.expanduser())
    if options.json:
        results = [_result(run, study) for run in study.runs]
        found = {"runs": results, "target_loss": study.target, "findings": study.findings}
        print(json.dumps({"format_version": 1, **found, **differences}, indent=2))
        return 0
    for table in tables:
        print_table(table)
    if same := [part for part, found in differences.items() if not found]:
        print_lines(["", f"The same in all: {', '.join(same)}."])
    print_study(study)
    unfinished = [run for run in runs if run.status != "finished"]
    print_lines(
        f"{run.name} has no result: {run.status}, at step {run.step}." for run in unfinished
    )
    print_lines([f"Wrote {page}."])
    return 0


def _settings(run: Run) -> Values:
    values = StoredConfig.of(run.config).values if run.config else {}
    flat = flatten(values | {"run_dir": None})
    return {key: without_secrets(v) if isinstance(v, str) else v for key, v in flat.items()}


def _code(run: Run) -> Values:
    """Of its latest start. A run of an earlier release has no record."""
    starts = (read_record(Path(run.name, PROVENANCE_NAME)) or {}).get("starts") or [{}]
    commits = {f"{name} commit": text for name, text in starts[-1].get("commits", {}).items()}
    return {**starts[-1].get("versions", {}), **commits, "devices": starts[-1].get("devices")}


def _differing(records: Iterable[Values]) -> dict[str, list[object]]:
    records = list(records)
    by_key = {key: [each.get(key) for each in records] for record in records for key in record}
    return {key: values for key, values in by_key.items() if values.count(values[0]) < len(values)}


def _table(part: str, found: dict[str, list[object]], runs: Sequence[Run]) -> Table:
    rows = [
        [key, *("-" if value is None else show_value(value) for value in values)]
        for key, values in found.items()
    ]
    headings = ["", *(run.name for run in runs)]
    return Table(f"Differences in {part}", headings, rows, range(len(headings)))


def _result(run: Run, study: Study) -> Values:
    tokens, seconds = study.cost(run) or (None, None)
    figures = {key: run.number(key) for key in (*RESULT_KEYS, *COST_KEYS)}
    costs = {"tokens_to_target": tokens, "seconds_to_target": seconds}
    return {"run_dir": run.name, "status": run.status, **figures, **costs}
