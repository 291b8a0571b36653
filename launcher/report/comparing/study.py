"""What a sweep or a comparison has found, as sentences and tables for a terminal or a page."""

import math
import statistics
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.options.values import get_key
from launcher.report.comparing import cross_entropy
from launcher.report.comparing.costs import Cost, common_target, cost_of_reaching
from launcher.report.comparing.edges import edge_findings
from launcher.report.comparing.measures import held_out_rows
from launcher.report.comparing.trials import (
    CONFIDENCE,
    Trial,
    contests,
    differ_in_loss,
    is_number,
    noise_between,
    setting_text,
    trials_of,
    tuned_keys,
)
from launcher.report.runs import Run
from launcher.units import count_text

BATCH_KEYS = ("train.global_batch_size", "dataset.seq_length")
OTHER_DATA = (
    "The runs differ in their data or their tokenizer, so their losses may not be comparable."
)
OTHER_LOSSES = (
    "The runs differ in their objective or its keys, so their losses measure different things, and "
    "a lower one or a higher rank need not be better."
)
PAIR_ACCURACY = "val_reward_accuracy"
BY_BEST = (
    "A run that keeps checkpoints/best counts with that checkpoint's val_loss, and not its last."
)
OTHER_TOKENS = (
    "In the same number of steps, larger batches have seen more tokens. To compare them fairly, "
    "give train.tokens in place of train.steps."
)


def have_other_data(runs: Sequence[Run]) -> bool:
    files = {repr(found) for run in runs if (found := run.summary.get("data_digests"))}
    return len(files) > 1 or len({held_out_rows(run.config) for run in runs if run.config}) > 1


def _have_other_batches_for_as_many_steps(contest: Sequence[Trial]) -> bool:
    batches = {
        math.prod(get_key(config, key) for key in BATCH_KEYS)
        for config in (trial.runs[0].config for trial in contest)
        if all(get_key(config, key) for key in ("train.steps", *BATCH_KEYS))
    }
    return len(batches) > 1


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    # The others hold numbers.
    text_columns: Container[int]


class Study:
    def __init__(self, runs: Sequence[Run], is_sweep: bool = True) -> None:
        """Runs that are no sweep have no grid, so each choice of settings stands alone."""
        self.is_by_cross_entropy = cross_entropy.differ_in_distillation(run.config for run in runs)
        if self.is_by_cross_entropy:
            runs = list(map(cross_entropy.by_cross_entropy, runs))
        self.runs, self.is_sweep = runs, is_sweep
        self.trials = trials_of(runs)
        self.measure = self.trials[0].measure
        self.tuned = tuned_keys(self.trials) if is_sweep else []
        self.contests = contests(self.trials, self.tuned)
        if not self.tuned:
            self.contests = [[trial] for trial in self.trials if trial.has_result]
        self.has_other_losses = differ_in_loss(self.trials)
        self.target = None if self.has_other_losses else common_target(self.contests)

    def cost(self, run: Run) -> Cost | None:
        return None if self.target is None else cost_of_reaching(run, self.measure, self.target)

    @cached_property
    def findings(self) -> list[str]:
        # A sweeper varies all keys at once, so its one contest may mix losses.
        fair = (each for each in self.contests if not differ_in_loss(each))
        edges = (text for each in fair for text in edge_findings(each, self.tuned))
        cautions = [OTHER_LOSSES] * self.has_other_losses
        cautions += [OTHER_DATA] * have_other_data(self.runs)
        cautions += [OTHER_TOKENS] * any(map(_have_other_batches_for_as_many_steps, self.contests))
        cautions += [BY_BEST] * any(r.result("val_loss") != r.number("val_loss") for r in self.runs)
        cautions += [cross_entropy.EXPLANATION] * self.is_by_cross_entropy
        return [*self._verdict(), *edges, *cautions]

    def _verdict(self) -> Iterator[str]:
        rivals = [contest[0] for contest in self.contests]
        if len(rivals) == 1:
            rivals = [trial for trial in self.contests[0] if trial.has_result]
        rivals = [each for each in rivals if not self._is_other_rung(each, rivals[0])]
        if len(rivals) < 2 or self.has_other_losses:
            return
        best, second = rivals[:2]
        lead, noise = second.mean - best.mean, noise_between(best, second)
        found = f"{self._name(best)} is best, with {self.measure} {best.mean:.4f}. "
        found += f"It leads {self._name(second)} by {lead:.4f}"
        if noise is None:
            how = "Add train.seed=1,2,3 to the sweep" if self.is_sweep else "Compare more seeds"
            yield f"{found}, which one seed cannot tell from noise. {how}."
        else:
            side = "within" if lead <= noise else "more than"
            yield f"{found}, which is {side} the noise of {noise:.4f} ({CONFIDENCE:.0%} interval)."

    def _is_other_rung(self, trial: Trial, best: Trial) -> bool:
        """That a wider or longer run is better is no finding. That another kind of layer is, is."""
        pairs = ((value, best.settings[key]) for key, value in trial.without(*self.tuned).items())
        has_other_number = any(is_number(a) and is_number(b) and a != b for a, b in pairs)
        return self.is_sweep and trial.size != best.size and has_other_number

    def _name(self, trial: Trial) -> str:
        return trial.label if self.is_sweep and trial.label else trial.runs[0].name

    @cached_property
    def tables(self) -> list[Table]:
        bests = [contest[0] for contest in self.contests]
        tables = []
        if self.tuned and any(len(trial.runs) > 1 for trial in self.trials):
            tables += [("Means over seeds", [trial for trial in self.trials if trial.losses])]
        if self.tuned:
            tables += [(f"Each at its best {', '.join(self.tuned)}", bests)]
        elif len(self.runs) > 1:
            tables += [("Results", [trial for trial in self.trials if trial.losses])]
        return [self._table(title, trials) for title, trials in tables if trials]

    def _table(self, title: str, trials: Sequence[Trial]) -> Table:
        keys = ["runs"] * (not self.is_sweep) + list(trials[0].settings)
        figures = [self._figures(trial) for trial in trials]
        shown = [name for name in figures[0] if any(each[name] for each in figures)]
        rows = []
        for trial, own in zip(trials, figures, strict=True):
            names = [", ".join(run.name for run in trial.runs)] * (not self.is_sweep)
            values = map(setting_text, trial.settings.values())
            rows.append([*names, *values, *(own[name] or "-" for name in shown)])
        return Table(title, [*keys, *shown], rows, range(len(keys)))

    def _figures(self, trial: Trial) -> dict[str, str]:
        done, first = len(trial.losses), trial.finished[0]
        costs = [self.cost(run) for run in trial.finished]
        tokens = time = ""
        if all(costs):
            tokens, time = Cost(*map(statistics.fmean, zip(*costs, strict=True))).texts
        parameters, flops = first.number("parameters"), first.number("flops")
        target = f"{self.target or 0:.4f}"
        seeds = f"{done}" if done == len(trial.runs) else f"{done} of {len(trial.runs)}"
        accuracies = [
            each for run in trial.finished if (each := run.result(PAIR_ACCURACY)) is not None
        ]
        return {
            self.measure: f"{statistics.fmean(trial.losses):.4f}",
            "spread": "" if trial.spread is None else f"±{trial.spread:.4f}",
            PAIR_ACCURACY: f"{statistics.fmean(accuracies):.4f}" if accuracies else "",
            "seeds": seeds * (len(trial.runs) > 1),
            f"tokens to {target}": tokens,
            f"time to {target}": time,
            "parameters": count_text(parameters) if parameters else "",
            "FLOPs": f"{flops:.2e}" if flops else "",
        }
