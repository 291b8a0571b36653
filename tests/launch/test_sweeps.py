"""Sweeps through Hydra's own launcher and sweeper, and through the real plugins."""

import csv
import os
import signal
import sys

import psutil
import pytest
import yaml

from launcher.checkpoint.run_folder import load_config
from tests.launch.commands import (
    SMALL,
    WITH_FAULTS,
    contents,
    launch,
    metrics,
    started,
    summary,
    wait_until,
)
from tests.launch.test_signals import held_in_a_step, let_signal_arrive

QUICK = (*SMALL, "train.steps=8", "run_dir=sweep")


def table(sweep):
    with (sweep / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_failed_job_does_not_stop_the_rest_and_a_second_sweep_knows_its_jobs(
    tmp_path, two_rank_job, two_ranks_alone
):
    sweep, rate = tmp_path / "sweep", load_config(two_ranks_alone).optimizer.lr
    base = ("-m", *two_rank_job, "run_dir=sweep")
    ended = launch(tmp_path, *base, f"optimizer.lr=1e-5,1e30,{rate}", status=1)
    rows = table(sweep)
    assert [(row["rank"], row["job"], row["status"]) for row in rows] == [
        ("1", "2", "finished"),
        ("2", "0", "finished"),
        ("", "1", "failed"),
    ]
    assert float(rows[0]["val_loss"]) == summary(sweep / "2")["val_loss"]
    assert "step " in rows[2]["error"] and "failed" in ended.stdout
    assert metrics(sweep / "2") == metrics(two_ranks_alone)
    assert (sweep / "report.html").stat().st_size

    before = [contents(sweep / name) for name in "02"]
    ended = launch(tmp_path, *base, f"optimizer.lr={rate},1e-4,1e-5", "logging.every=2")
    assert ended.stderr.count("already finished") == 2
    assert [contents(sweep / name) for name in "02"] == before
    rates = [load_config(job).optimizer.lr for job in sorted(sweep.glob("[0-9]*"))]
    assert rates == [1e-5, 1e30, rate, 1e-4]


def test_a_grid_is_validated_before_its_first_job(tmp_path):
    ended = launch(tmp_path, "-m", *QUICK, "optimizer=lars,sgd", "optimizer.eeta=0.1", status=2)
    assert "optimizer.eeta" in ended.stderr and "(job optimizer=sgd)" in ended.stderr
    ended = launch(tmp_path, "-m", *QUICK, "optimizer=lars,sdg", status=2)
    assert "no choice 'sdg'" in ended.stderr
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_ctrl_c_saves_the_running_job_and_starts_no_other(tmp_path):
    arguments = ("-m", *QUICK, WITH_FAULTS, "optimizer=sgd,lars")
    with held_in_a_step(tmp_path, *arguments, ranks=1) as (command, hold):
        command.press_ctrl_c()
        let_signal_arrive()
        (hold / "go").touch()
        assert command.ended().status == 130
    rows = table(tmp_path / "sweep")
    assert [(row["optimizer"], row["status"]) for row in rows] == [
        ("sgd", "stopped"),
        ("lars", "not run"),
    ]


@pytest.mark.slow
def test_joblib_jobs_run_side_by_side_save_on_ctrl_c_and_resume(tmp_path):
    arguments = ("-m", *QUICK, WITH_FAULTS, "optimizer=sgd,lars", "hydra/launcher=joblib")
    arguments += ("hydra.launcher.n_jobs=3", "env.HOLD=hold-${optimizer.name}")
    holds = [tmp_path / "hold-sgd", tmp_path / "hold-lars"]
    for hold in holds:
        hold.mkdir()
    with started(tmp_path, *arguments) as command:
        command.wait_for(lambda: all((hold / "held-0").exists() for hold in holds))
        command.press_ctrl_c()
        let_signal_arrive()
        for hold in holds:
            (hold / "go").touch()
        ended = command.ended()
        assert ended.status == 130 and "Traceback" not in ended.output
    assert [row["status"] for row in table(tmp_path / "sweep")] == ["stopped"] * 2
    speeds = metrics(tmp_path / "sweep/1", "tokens_per_s")

    launch(tmp_path, *arguments)
    assert [row["status"] for row in table(tmp_path / "sweep")] == ["finished"] * 2
    assert metrics(tmp_path / "sweep/1", "tokens_per_s")[: len(speeds)] == speeds


@pytest.mark.slow
def test_optuna_is_given_the_validation_loss(tmp_path):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1")
    space = ("hydra.sweeper.sampler.seed=0", "optimizer.lr=tag(log,interval(1e-5,1e-2))")
    launch(tmp_path, "-m", *QUICK, "dataset.cache_dir=a=b", *search, *space)
    found = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    best, _ = table(tmp_path / "sweep")
    assert found["best_value"] == summary(tmp_path / "sweep" / best["job"])["val_loss"]
    assert found["best_params"] == {"optimizer.lr": float(best["optimizer.lr"])}


@pytest.mark.slow
def test_submitit_tasks_are_the_ranks_and_a_requeue_resumes(tmp_path, two_ranks_alone):
    arguments = (*QUICK, WITH_FAULTS, "hydra/launcher=submitit_local")
    arguments += ("hydra.launcher.tasks_per_node=2",)
    with held_in_a_step(tmp_path, *arguments, ranks=2) as (command, hold):
        # The signal that comes shortly before the time limit.
        for held in hold.glob("held-*"):
            task = psutil.Process(int(held.read_text().split()[0])).parent()
            task.send_signal(signal.SIGUSR2)
        let_signal_arrive()
        (hold / "go").touch()
        ended = command.ended()
        assert ended.status == 0, ended.output
        wait_until(lambda: not command.processes(), seconds=20)
    logs = "".join(path.read_text() for path in tmp_path.glob("sweep/.submitit/*/*_log.*"))
    assert "Requeued job" in logs
    assert metrics(tmp_path / "sweep/0") == metrics(two_ranks_alone)


@pytest.mark.parametrize(("preset", "gpus"), [("slurm", True), ("slurm_cpu", False)])
@pytest.mark.slow_after(1)
def test_the_slurm_presets_ask_for_what_the_layout_needs(tmp_path, preset, gpus):
    for name in ("sbatch", "srun"):
        stand_in = tmp_path / name
        stand_in.write_text('#!/bin/sh\ncp "$1" submitted.sh\necho "no such partition" >&2\nexit 1')
        stand_in.chmod(0o755)
    layout = ("parallel.nnodes=2", "parallel.tensor=4", "parallel.pipeline=2")
    only_stand_ins = {
        "PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath])
    }
    ended = launch(
        tmp_path, f"hydra/launcher={preset}", *layout, status=1, variables=only_stand_ins
    )
    assert "no such partition" in ended.stderr and "Traceback" not in ended.stderr
    script = (tmp_path / "submitted.sh").read_text()
    assert "--nodes=2" in script and "--ntasks-per-node=1" in script and "USR2@300" in script
    assert ("--gpus-per-node=4" in script) == gpus
