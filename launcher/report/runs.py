"""What a run folder holds, read leniently: it may be live, failed, or from another release."""

import json
import logging
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic_core import from_json

from launcher.checkpoint.run_folder import SWEEP_NAME, is_run, is_sweep, read_record
from launcher.errors import UserError
from launcher.files.yaml_text import parse_yaml
from launcher.hiding import hide_in_text, shown_override, with_hidden_variables, without_secrets
from launcher.options.values import Values, flatten

log = logging.getLogger(__name__)

LOG_RECORD = re.compile(r"^\d{4}-\d\d-\d\d [\d:,]+ ([A-Z]+) ", re.MULTILINE)
LOG_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, str]
    summary: dict[str, Any]
    curves: dict[str, Curve]
    error: str
    # Its values, with the private variables hidden.
    config: Values
    # What its sweep has recorded of it.
    overrides: Sequence[str] = ()
    is_pruned: bool = False

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        if self.is_pruned and self.summary.get("status") != "finished":
            return "pruned"
        return str(self.summary.get("status") or ("unfinished" if self.curves else "no steps"))

    @property
    def warnings(self) -> list[str]:
        warnings = self.summary.get("warnings")
        return (
            [without_secrets(str(text)) for text in warnings] if isinstance(warnings, list) else []
        )

    @property
    def sources(self) -> list[tuple[str, float, float]]:
        """Each one's name, and the tokens and epochs that were read of it."""
        try:
            return [
                (without_secrets(str(each["name"])), float(each["tokens"]), float(each["epochs"]))
                for each in self.summary["sources"]
            ]
        except (KeyError, TypeError, ValueError):
            return []

    @property
    def step(self) -> int:
        return int(self.number("step") or _last_step(self.curves))

    def number(self, key: str) -> float | None:
        """The summary's figure, or else the last one that was logged."""
        value = self.summary.get(key)
        if isinstance(value, int | float) and math.isfinite(value):
            return value
        return float(self.curves[key].values[-1]) if key in self.curves else None

    def result(self, measure: str) -> float | None:
        """The loss that it is compared by: that of its best checkpoint, if it keeps one."""
        best = self.number(f"best_{measure}")
        return self.number(measure) if best is None else best

    def from_step_zero(self, key: str) -> Curve:
        """A validation curve begins with the figure from before training, which the summary has."""
        curve, (metric, slash, source) = self.curves[key], key.partition("/")
        # An EMA starts as the raw weights.
        initial = self.number(f"initial_{metric.removesuffix('_ema')}{slash}{source}")
        if initial is None:
            return curve
        return Curve(np.append(0, curve.steps), np.append(initial, curve.values))


def read_run(folder: Path, error: str | None = None) -> Run:
    """`error` is what its sweep recorded."""
    curves = read_curves(folder / "metrics.jsonl")
    summary = _read_mapping(folder / "summary.json")
    if isinstance(summary.get("step"), int) and summary["step"] < _last_step(curves):
        summary = {}  # it describes an earlier attempt, and the run has gone on since
    config = _read_mapping(folder / "config.yaml")
    # A report is made to be passed around, and the run may have been stored with its secrets.
    if isinstance(config.get("env"), dict):
        hide_in_text(config["env"])
    values = flatten(config := with_hidden_variables(config))
    settings = {key: _setting_text(value) for key, value in values.items()}
    error = error or str(
        summary.get("error", "") if summary else _closing_error(folder / "train.log")
    )
    return Run(folder.resolve().name, settings, summary, curves, without_secrets(error), config)


def read_sweep(folder: Path) -> list[Run]:
    """Every job, also one that was refused before it had a folder."""
    path = folder / SWEEP_NAME
    try:
        jobs = {int(job["number"]): job for job in (read_record(path) or {})["jobs"]}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: it is damaged") from error
    return [
        replace(
            read_run(folder / str(number), job.get("error")),
            overrides=list(map(shown_override, job.get("overrides", ()))),
            is_pruned=bool(job.get("is_pruned")),
        )
        for number, job in sorted(jobs.items())
    ]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Those runs, and the jobs of those sweeps, each named by its path."""
    runs = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        try:
            if is_sweep(folder):
                runs += [replace(job, name=str(folder / job.name)) for job in read_sweep(folder)]
            elif is_run(folder):
                runs.append(replace(read_run(folder), name=str(folder)))
            else:
                raise UserError(f"{folder}: not a run or a sweep")
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}") from error
    # One sweep's overrides do not show how its jobs differ from the runs of another folder.
    return runs if len(folders) == 1 else [replace(run, overrides=()) for run in runs]


def _closing_error(path: Path) -> str:
    """The log's last message, if that is an error."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        parts = LOG_RECORD.split(file.read().decode(errors="replace"))
    return parts[-1].strip() if parts[-2:-1] == ["ERROR"] else ""


def _last_step(curves: dict[str, Curve]) -> int:
    return int(max((curve.steps[-1] for curve in curves.values()), default=0))


def read_curves(path: Path) -> dict[str, Curve]:
    """Each numeric key's finite values. Lines that a crash tore are passed over."""
    if not path.is_file():
        return {}
    columns: dict[str, tuple[array[float], array[float]]] = defaultdict(
        lambda: (array("d"), array("d"))
    )
    with path.open("rb") as file:
        for text in file:
            try:
                line = from_json(text)
                step = float(line.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue
            for key, value in line.items():
                if type(value) is float or type(value) is int:
                    steps, values = columns[key]
                    steps.append(step)
                    values.append(value)
    curves = {}
    for key, (steps, values) in columns.items():
        finite = np.isfinite(values) & np.isfinite(steps)
        if finite.any():
            curves[key] = Curve(np.asarray(steps)[finite], np.asarray(values)[finite])
    return curves


def _read_mapping(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        text = path.read_text(encoding="utf-8")
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        if path.suffix == ".json":
            document = json.loads(text)
        else:
            document = parse_yaml(text, path, lambda text: yaml.load(text, loader))
    except (ValueError, UserError):
        document = None
    if not isinstance(document, dict):
        log.warning("%s is damaged, so the report leaves it out.", path)
        return {}
    return document


def _setting_text(value: Any) -> str:
    if isinstance(value, str):
        return without_secrets(value)
    return json.dumps(value, ensure_ascii=False, default=str)
