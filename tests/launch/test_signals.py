"""Stopping: each signal, a second Ctrl-C, and the death of the parent or of a rank."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from launcher.launch.processes import usable_cores
from tests.launch.commands import SMALL, WITH_FAULTS, launch, metrics, started, summary, wait_until

ONE_RANK = (*SMALL, WITH_FAULTS, "train.steps=8")


@contextmanager
def held_in_a_step(folder, *arguments, ranks, variables=None):
    """Each rank waits inside its second step until `go` exists."""
    hold = folder / f"hold-{time.monotonic_ns()}"
    hold.mkdir()
    with started(folder, *arguments, variables={"HOLD": str(hold), **(variables or {})}) as command:
        command.wait_for(lambda: sum(bool(p.read_text()) for p in hold.glob("held-*")) == ranks)
        yield command, hold


def let_signal_arrive():
    time.sleep(1)


@pytest.mark.slow
def test_signals_save_and_exit_and_the_resumed_run_is_the_unbroken_one(
    tmp_path, two_rank_job, two_ranks_alone
):
    run_dir = tmp_path / "run"
    with held_in_a_step(tmp_path, *two_rank_job, "run_dir=run", ranks=2) as (command, hold):
        refused = launch(tmp_path, *two_rank_job, "run_dir=run", status=2)
        assert f"in use by process {command.process.pid}" in refused.stderr
        command.press_ctrl_c()
        let_signal_arrive()
        (hold / "go").touch()
        assert command.ended().status == 130
        assert not command.processes()
    first = summary(run_dir)
    assert (first["status"], first["signal"]) == ("stopped", signal.SIGINT)
    assert (run_dir / f"checkpoints/step_{first['step']}").is_dir()

    # As Slurm does it: to every process, and more than once.
    with held_in_a_step(tmp_path, "resume", "run", ranks=2) as (command, hold):
        for process in command.processes() * 2:
            process.send_signal(signal.SIGTERM)
        let_signal_arrive()
        (hold / "go").touch()
        ended = command.ended()
        assert ended.status == 143 and f"resume {run_dir}" in ended.stderr
    assert first["step"] < summary(run_dir)["step"] < 8

    launch(tmp_path, "resume", "run")
    assert metrics(run_dir, "step") == list(range(1, 9))
    assert metrics(run_dir) == metrics(two_ranks_alone)


def test_one_rank_runs_in_the_commands_own_process_and_saves_on_sigusr1(tmp_path):
    with held_in_a_step(tmp_path, *ONE_RANK, "run_dir=run", ranks=1) as (command, hold):
        assert int((hold / "held-0").read_text().split()[0]) == command.process.pid
        command.process.send_signal(signal.SIGUSR1)
        let_signal_arrive()
        (hold / "go").touch()
        assert command.ended().status == 128 + signal.SIGUSR1
    assert (tmp_path / f"run/checkpoints/step_{summary(tmp_path / 'run')['step']}").is_dir()


@pytest.mark.parametrize("how", [(), ("env.FRESH_PROCESS=1",)])
@pytest.mark.slow
def test_a_second_ctrl_c_ends_at_once(tmp_path, how):
    with held_in_a_step(tmp_path, *ONE_RANK, *how, ranks=1) as (command, _):
        command.press_ctrl_c()
        let_signal_arrive()
        assert command.process.poll() is None
        command.press_ctrl_c()
        ended = command.ended()
        assert ended.status == 130 and "without saving" in ended.stderr
        assert not command.processes()


@pytest.mark.slow
def test_ranks_share_the_cores_and_end_with_a_killed_parent(tmp_path, two_rank_job):
    unset = {"OMP_NUM_THREADS": None}
    with held_in_a_step(tmp_path, *two_rank_job, ranks=2, variables=unset) as (command, hold):
        assert int((hold / "held-1").read_text().split()[1]) == max(1, usable_cores() // 2)
        command.process.kill()
        wait_until(lambda: not command.processes(), seconds=20)


@pytest.mark.slow
def test_a_killed_rank_is_named_and_ends_its_waiting_peer(tmp_path, two_rank_job):
    with held_in_a_step(tmp_path, *two_rank_job, ranks=2) as (command, hold):
        os.kill(int((hold / "held-1").read_text().split()[0]), signal.SIGKILL)
        ended = command.ended()
        assert ended.status == 1 and "rank 1 was killed by signal 9" in ended.stderr
        assert "A rank needs about" in ended.stderr
        assert not command.processes()
