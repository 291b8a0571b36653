"""sweep.halving."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import TrainingError, UserError
from launcher.report.runs import Curve, Run
from launcher.sweep.folder import SweepFolder
from launcher.sweep.halving import Halving, _losses_at, brackets, rungs
from launcher.sweep.table import ranked_rows
from tests.launch.commands import SMALL, launch, metrics, summary
from tests.launch.test_sweeps import table
from tests.support.configs import saved_tensors, small_config


@given(st.integers(1, 500), st.integers(2, 20))
def test_rungs_rise_and_there_is_one_if_there_is_a_choice(candidates, factor):
    shares = rungs(candidates, factor)
    assert shares == sorted(set(shares)) and bool(shares) == (candidates > 1)
    assert len(shares) <= math.ceil(math.log(candidates, factor) + 1e-9)


def test_jobs_with_no_rival_are_refused(tmp_path):
    keys = ["optimizer.name=sgd", "optimizer.name=lars", "model.hidden_size=32", "train.steps=4"]
    configs = [small_config(None, key, f"train.seed={seed}") for key in keys for seed in (1, 2)]
    with pytest.raises(UserError, match="no two configs of this sweep share"):
        brackets(dict(enumerate(configs)))


def test_jobs_compete_only_if_they_are_scored_on_the_same_data():
    def competing(*keys):
        choices = product(("a.txt", "b.txt"), (1, 2))
        jobs = [(f"dataset.path={path}", f"optimizer.lr_scale={scale}") for path, scale in choices]
        configs = [small_config(None, "dataset.name=files", *job, *keys) for job in jobs]
        return brackets(dict(enumerate(configs)))

    assert competing() == [[[0], [1]], [[2], [3]]]
    assert competing("dataset.val_path=held.txt") == [[[0], [1], [2], [3]]]


def test_jobs_compete_only_under_the_same_teacher():
    choices = product(("acme/small", "acme/large"), (1, 2))
    jobs = [(f"finetune.distill.teacher={t}", f"optimizer.lr_scale={s}") for t, s in choices]
    configs = [small_config(None, "finetune.name=distill", *job) for job in jobs]
    assert brackets(dict(enumerate(configs))) == [[[0], [1]], [[2], [3]]]


@pytest.mark.parametrize(
    "choices",
    [
        ("finetune.preference.sft_weight=0", "finetune.preference.sft_weight=1"),
        ("dataset.max_rows=10", "dataset.max_rows=100"),
        ("dataset.split=[9,1,0]", "dataset.split=[1,1,0]"),
    ],
)
def test_jobs_compete_only_under_the_same_loss_and_held_out_rows(choices):
    keys = ("finetune.name=dpo", "dataset.name=files", "dataset.path=pairs.jsonl")
    jobs = product(choices, ("optimizer.lr_scale=1", "optimizer.lr_scale=2"))
    configs = [small_config(None, *keys, *job) for job in jobs]
    assert brackets(dict(enumerate(configs))) == [[[0], [1]], [[2], [3]]]


def halve(folder, train, jobs, fails=lambda number, share: False, most_rounds=99):
    """Drives the rounds as a sweep does. Gives each one's share and jobs."""
    sweep, rounds = SweepFolder(folder), []
    numbers = sweep.claim((keys, small_config(None, *keys)) for keys in jobs)
    configs = {n: small_config(sweep.folder_of(n), *jobs[n]) for n in numbers}
    for due, _ in zip(Halving(sweep, configs, 3).rounds(), range(most_rounds), strict=False):
        rounds.append((due.share, sorted(due.jobs)))
        pause = [f"train.stop_after_share={due.share}"] * (due.share < 1)
        for number in due.jobs:
            try:
                if fails(number, due.share):
                    raise TrainingError("diverged")
                train(small_config(sweep.folder_of(number), *jobs[number], *pause))
            except TrainingError as error:
                sweep.record_failure(number, str(error), 1)
    return rounds, {row["job"]: row["status"] for row in ranked_rows(sweep)}


# Rates so low that a higher one is always better.
RATES = [[*SMALL, f"optimizer.lr={rate}"] for rate in (1e-7, 1e-6, 1e-5, 1e-4)]


@pytest.mark.engine
@pytest.mark.slow
def test_each_optimizer_keeps_its_best_with_all_its_seeds(tmp_path, train):
    seeds = [[*keys, f"train.seed={seed}"] for keys, seed in product(RATES[2:], (1, 2))]
    jobs = [[*keys, "optimizer.name=sgd"] for keys in RATES] + seeds
    rounds, statuses = halve(tmp_path, train, jobs, most_rounds=1)
    assert rounds == [(0.2, [0, 1, 2, 3])]
    rounds, statuses = halve(tmp_path, train, jobs)
    assert rounds == [(0.5, [2, 3, 4, 5, 6, 7]), (1.0, [3, 6, 7])]
    assert statuses == {n: "finished" if n in (3, 6, 7) else "pruned" for n in range(8)}
    assert [summary(tmp_path / str(n))["step"] for n in range(4)] == [2, 2, 5, 10]
    assert halve(tmp_path, train, jobs) == ([], statuses)


@pytest.mark.engine
def test_the_next_best_takes_the_place_of_a_survivor_that_fails(tmp_path, train):
    rounds, statuses = halve(tmp_path, train, RATES, lambda n, share: (n, share) == (3, 1.0))
    assert rounds[2:] == [(1.0, [3]), (0.5, [1]), (1.0, [2])]
    assert statuses == {0: "pruned", 1: "pruned", 2: "finished", 3: "failed"}


@pytest.mark.engine
def test_a_job_of_an_earlier_sweep_is_not_judged_by_its_final_loss(tmp_path, train):
    jobs = [[*SMALL, f"optimizer.lr={rate}"] for rate in (1e-3, 1.2e-3)]
    SweepFolder(tmp_path).claim([(jobs[0], small_config(None, *jobs[0]))])
    train(small_config(tmp_path / "0", *jobs[0]))
    assert halve(tmp_path, train, jobs)[1] == {0: "finished", 1: "finished"}
    assert summary(tmp_path / "1")["val_loss"] < summary(tmp_path / "0")["val_loss"]


@pytest.mark.engine
def test_nothing_is_pruned_while_a_job_has_stopped_short_of_the_rung(tmp_path, train):
    jobs = [[*keys, "train.stop_after_steps=1"] for keys in RATES[:2]]
    assert halve(tmp_path, train, jobs) == ([(0.5, [0, 1])], {0: "stopped", 1: "stopped"})


@pytest.mark.slow
def test_a_survivor_is_the_run_that_was_left_alone_and_a_pruned_job_can_be_resumed(tmp_path):
    base = (*SMALL, "train.steps=12", "model.dropout=0.1", "optimizer=fused_ema_adamw")
    ended = launch(tmp_path, *base, "optimizer.lr=1e-5,1e-3", "sweep.halving=3", "run_dir=sweep")
    rows = table(sweep := tmp_path / "sweep")
    assert [(row["job"], row["status"], row["step"]) for row in rows] == [
        ("1", "finished", "12"),
        ("0", "pruned", "6"),
    ]
    assert "the highest that was tried" in ended.stdout and float(rows[0]["flops"]) > 0
    launch(tmp_path, *base, "optimizer.lr=1e-3", "run_dir=alone")
    assert metrics(sweep / "1") == metrics(tmp_path / "alone")
    weights = saved_tensors(sweep / "1"), saved_tensors(tmp_path / "alone")
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    ended = launch(tmp_path, "resume", "sweep/0", "sweep.halving=3", status=2)
    assert "its keys are for a sweep" in ended.stderr
    launch(tmp_path, "resume", "sweep/0")
    assert summary(sweep / "0")["status"] == "finished"


@pytest.mark.parametrize(
    ("keeps_best", "branch_step", "loss"), [(True, 0, 2.0), (False, 0, 3.0), (True, 2, 3.0)]
)
def test_a_job_that_has_begun_to_overfit_meets_a_rung_with_its_own_best(
    keeps_best, branch_step, loss
):
    curves = {"val_loss": Curve(np.array([2, 4, 6]), np.array([2.0, 3.0, 1.0]))}
    config = small_config(None, f"checkpoint.keep_best={keeps_best}").model_dump()
    run = Run("0", {}, {"initial_val_loss": 1.5}, curves, "", config)
    assert _losses_at(run, 4, branch_step).validation == loss
