"""Runs that differ only in their seed, taken together, and the contests that they take part in."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from launcher.options.values import Values, get_key, show_value
from launcher.report.comparing.axes import SEED, Typed, settings_by_run
from launcher.report.comparing.measures import loss_kind
from launcher.report.runs import Run

# What makes a run larger or longer, beside its parameters.
LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
CONFIDENCE = 0.95

Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def setting_text(value: Any) -> str:
    return f"{value:g}" if type(value) is float else show_value(value)


def overrides_text(settings: Values) -> str:
    return " ".join(f"{key}={setting_text(value)}" for key, value in settings.items())


@dataclass(frozen=True, eq=False)
class Trial:
    """One choice of settings, with a run for each seed. `measure` is the key of their loss."""

    settings: Values
    runs: list[Run]
    measure: str

    @cached_property
    def finished(self) -> list[Run]:
        return [
            r for r in self.runs if r.status == "finished" and r.number(self.measure) is not None
        ]

    @cached_property
    def losses(self) -> list[float]:
        return [run.result(self.measure) or 0.0 for run in self.finished]

    @property
    def has_result(self) -> bool:
        """The seeds that survived would flatter settings under which another one failed."""
        return bool(self.losses) and all(run.status != "failed" for run in self.runs)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.losses) if self.has_result else math.inf

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds."""
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    @property
    def label(self) -> str:
        return overrides_text(self.settings)

    @property
    def size(self) -> tuple[Any, ...] | None:
        """The parameters and the length. None until a run has ended."""
        for run in self.runs:
            if (parameters := run.number("parameters")) is not None:
                return parameters, *(get_key(run.config, key) for key in LENGTH_KEYS)
        return None

    @cached_property
    def loss_kind(self) -> str | None:
        """None for settings that were refused."""
        return next((loss_kind(run.config) for run in self.runs if run.config), None)

    def without(self, *keys: str) -> Values:
        return {key: value for key, value in self.settings.items() if key not in keys}


def trials_of(runs: Sequence[Run]) -> list[Trial]:
    """Best first."""
    measure = "val_loss" if any(run.number("val_loss") is not None for run in runs) else "loss"
    settings = settings_by_run([Typed(run.overrides, run.config) for run in runs])
    seen: Counter[str] = Counter()

    def identity(pair: tuple[Run, Values]) -> Hashable:
        # Runs with the same settings and seed differ in something that is hidden, or in their code.
        seen[whole := repr(pair[1])] += 1
        return repr({key: value for key, value in pair[1].items() if key != SEED}), seen[whole]

    trials = [
        Trial(
            {k: v for k, v in group[0][1].items() if k != SEED}, [run for run, _ in group], measure
        )
        for group in grouped(zip(runs, settings, strict=True), identity)
    ]
    return sorted(trials, key=lambda trial: trial.mean)


def differ_in_loss(trials: Iterable[Trial]) -> bool:
    return len({trial.loss_kind for trial in trials} - {None}) > 1


def tuned_keys(trials: Sequence[Trial]) -> list[str]:
    """The numbers among the settings that have a best value. For a size, more is simply better."""

    def keeps_size_and_loss(key: str) -> bool:
        return all(
            len({trial.size for trial in group} - {None}) <= 1 and not differ_in_loss(group)
            for group in grouped(trials, lambda trial: repr(trial.without(key)))
        )

    return [
        key
        for key in trials[0].settings
        if key not in LENGTH_KEYS
        and all(is_number(trial.settings[key]) for trial in trials if trial.runs[0].config)
        and keeps_size_and_loss(key)
    ]


def contests(trials: Sequence[Trial], tuned: Sequence[str]) -> list[list[Trial]]:
    """The trials that differ only in tuned numbers, such as one optimizer's. Best first."""
    groups = grouped(trials, lambda trial: repr(trial.without(*tuned)))
    return [group for group in groups if group[0].has_result]


def noise_between(first: Trial, second: Trial) -> float | None:
    """Half of Welch's interval for the difference of their means. None without two seeds each."""
    from scipy.special import stdtrit

    if first.spread is None or second.spread is None:
        return None
    counts = len(first.losses), len(second.losses)
    variances = first.spread**2 / counts[0], second.spread**2 / counts[1]
    if not (total := sum(variances)):
        return 0.0
    freedom = total**2 / sum(v**2 / (n - 1) for v, n in zip(variances, counts, strict=True))
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
