"""Successive halving: which jobs of a grid run next, and how far.

Each round is worked out anew from the jobs' folders. So a sweep that was stopped goes on where it
was, and when a survivor fails, the next best takes its place.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from launcher.checkpoint.branch import branch_step
from launcher.errors import UserError
from launcher.options.train import step_at_share
from launcher.options.values import with_keys
from launcher.report.comparing.costs import loss_curve
from launcher.report.comparing.measures import held_out_rows, loss_kind
from launcher.report.comparing.trials import grouped
from launcher.report.runs import Run, read_run
from launcher.schema import Config
from launcher.store.manifest import checkpoint_folders, resumed_manifest
from launcher.sweep.folder import SweepFolder

# Shares of a job's steps. The manual has the measurements that they were chosen by.
LAST_RUNG, EARLIEST_RUNG = 0.5, 0.075
# A rung is this many times 1/N of the next. With N=3, the last two are at a fifth and at half.
RUNG_SPACING = 1.2
WHOLE_RUN = 1.0

# The jobs that differ only in their seed. They go on, or are pruned, together.
Candidate = list[int]


@dataclass(frozen=True)
class Round:
    share: float
    jobs: list[int]


class Losses(NamedTuple):
    """A job's at a rung. One that passed that step in an earlier sweep may not have evaluated."""

    validation: float | None
    training: float


def rungs(candidates: int, factor: int) -> list[float]:
    """As few and as late as it takes to leave one candidate."""
    shares: list[float] = []
    while candidates > 1:
        share = LAST_RUNG * (RUNG_SPACING / factor) ** len(shares)
        if share < EARLIEST_RUNG:
            break
        shares.insert(0, round(share, 4))
        candidates = math.ceil(candidates / factor)
    return shares


def brackets(configs: Mapping[int, Config]) -> list[list[Candidate]]:
    """Jobs compete only with those of their own optimizer, model size, length and kind of loss."""

    def bracket(number: int) -> tuple[Any, ...]:
        config = configs[number]
        model, train = config.model, config.train
        experts = model.moe and model.moe.num_experts
        size = model.path, model.num_layers, model.hidden_size, model.ffn_hidden_size, experts
        data, objective = config.dataset, config.finetune.objective
        held_out = data.val_path or (data.name, data.path, data.subset)
        kind = objective and (objective.summary, objective.frozen)
        values = config.model_dump(mode="json")
        loss = repr([held_out, held_out_rows(values), config.tokenizer, kind, loss_kind(values)])
        return config.optimizer.name, *size, train.steps, train.epochs, train.tokens, loss

    def without_seed(number: int) -> str:
        values = configs[number].model_dump(mode="json", exclude={"vars", "run_dir"})
        return repr(with_keys(values, {"train.seed": None}))

    found = [grouped(jobs, without_seed) for jobs in grouped(configs, bracket)]
    if all(len(candidates) == 1 for candidates in found):
        raise UserError(
            "sweep.halving: it compares jobs with the same optimizer, size, length and "
            "validation data, and no two configs of this sweep share these. Sweep "
            "optimizer.lr_scale too, or give sweep.halving=null"
        )
    return found


class Halving:
    def __init__(self, sweep: SweepFolder, configs: Mapping[int, Config], factor: int) -> None:
        self._sweep, self._factor, self._brackets = sweep, factor, brackets(configs)
        self._launched: set[tuple[int, float]] = set()
        self._losses: dict[tuple[int, float], Losses] = {}

    def rounds(self) -> Iterator[Round]:
        """Run each round's jobs up to its share of their steps, before asking for the next."""
        while True:
            failed = {job.number for job in self._sweep.jobs() if job.error}
            pruned: list[int] = []
            due = [self._next_in(bracket, failed, pruned) for bracket in self._brackets]
            self._sweep.mark_pruned(pruned)
            if not (waiting := [each for each in due if each.jobs]):
                return
            share = min(each.share for each in waiting)
            jobs = [number for each in waiting if each.share == share for number in each.jobs]
            self._launched.update((number, share) for number in jobs)
            yield Round(share, jobs)

    def _next_in(self, bracket: Sequence[Candidate], failed: set[int], pruned: list[int]) -> Round:
        alive, places = [each for each in bracket if failed.isdisjoint(each)], len(bracket)
        # The other seeds of a failed job could give no result.
        pruned += [number for each in bracket if each not in alive for number in each]
        for share in (*rungs(places, self._factor), WHOLE_RUN):
            behind = [n for each in alive for n in each if self._loss(n, share) is None]
            if behind or share == WHOLE_RUN:
                # One that was launched and is still behind has met a time limit or a stop.
                return Round(share, [n for n in behind if (n, share) not in self._launched])
            means = _comparable_means([[self._losses[n, share] for n in each] for each in alive])
            alive = [each for _, each in sorted(zip(means, alive, strict=True))]
            places = math.ceil(places / self._factor)
            pruned += [number for each in alive[places:] for number in each]
            alive = alive[:places]
        raise AssertionError("the last share is the whole run")

    def _loss(self, number: int, share: float) -> Losses | None:
        """None until the job has a checkpoint at that share of its steps, or after it."""
        folder = self._sweep.folder_of(number)
        if (number, share) not in self._losses and checkpoint_folders(folder):
            manifest, run = resumed_manifest(folder), read_run(folder)
            start = branch_step(folder) or 0
            step = step_at_share(share, manifest.total_steps, start)
            if run.status == "finished" or (manifest.step >= step and share < WHOLE_RUN):
                self._losses[number, share] = _losses_at(run, min(step, run.step), start)
        return self._losses.get((number, share))


def _losses_at(run: Run, step: int, start: int) -> Losses:
    """Up to the step `start`, a branch's curves are its parent's, and the same as its rivals'."""
    held_out, trained = loss_curve(run, "val_loss"), loss_curve(run, "loss")
    evaluations = (
        {} if held_out is None else dict(zip(held_out.steps, held_out.values, strict=True))
    )
    validation, checkpoint = evaluations.get(step), run.config.get("checkpoint", {})
    keeps_lowest = checkpoint.get("keep_best") and checkpoint.get("best_metric") == "val_loss"
    if validation is not None and keeps_lowest and step > start:
        # In the end it will rank by its best checkpoint, even if it overfits from there on.
        validation = min(value for at, value in evaluations.items() if start < at <= step)
    training = math.inf if trained is None else np.interp(step, trained.steps, trained.values)
    return Losses(validation, float(training))


def _comparable_means(candidates: Sequence[Sequence[Losses]]) -> list[float]:
    """Of the validation loss if every job has one, and else of the training loss."""
    if any(job.validation is None for each in candidates for job in each):
        return [statistics.fmean(job.training for job in each) for each in candidates]
    return [statistics.fmean(job.validation or 0.0 for job in each) for each in candidates]
