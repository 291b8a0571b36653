"""Distillation's loss changes with its teacher, weight and temperature. Its cross-entropy does not.

So that is what compares runs which differ in those, or a distilled run with a plain one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from launcher.options.values import Values, get_key, is_under
from launcher.report.comparing.costs import SMOOTHED_STEPS
from launcher.report.runs import Run

KEY, TERM = "finetune.distill", "cross_entropy"
EXPLANATION = (
    "The runs differ in their distillation, so each loss here is the cross-entropy alone, "
    "without the KL."
)


def differ_in_distillation(configs: Iterable[Values]) -> bool:
    return len({repr(get_key(config, KEY)) for config in configs if config}) > 1


def may_differ_in_distillation(swept_keys: Iterable[str]) -> bool:
    """For a sweeper, which is told each job's loss before the other jobs are known."""
    return any(key in ("finetune", "finetune.name") or is_under(key, [KEY]) for key in swept_keys)


def by_cross_entropy(run: Run) -> Run:
    """With that in place of each of its losses."""
    if get_key(run.config, KEY) is None:
        return run
    summary, curves = _renamed(run.summary), _renamed(run.curves)
    if summary and (trained := run.curves.get(TERM)) is not None:
        is_recent = trained.steps > trained.steps[-1] - SMOOTHED_STEPS
        summary["loss"] = float(trained.values[is_recent].mean())
    return replace(run, summary=summary, curves=curves)


def _renamed(figures: Mapping[str, Any]) -> dict[str, Any]:
    terms = {key.replace(TERM, "loss", 1): value for key, value in figures.items() if TERM in key}
    return {**figures, **terms}
