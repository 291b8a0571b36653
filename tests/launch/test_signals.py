"""Stopping: each signal, a second Ctrl-C, and the death of the parent or of a rank."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from launcher.launch.processes import usable_cores
from launcher.out_of_memory import kills_for_memory
from tests.launch.commands import (
    LAUNCHER,
    SMALL,
    WITH_FAULTS,
    launch,
    metrics,
    started,
    summary,
    wait_until,
)

ONE_RANK = (*SMALL, WITH_FAULTS, "train.steps=8")


@contextmanager
def held_in_a_step(folder, *arguments, ranks, variables=None, program=LAUNCHER):
    """Each rank waits inside its second step until `go` exists."""
    hold = folder / f"hold-{time.monotonic_ns()}"
    hold.mkdir()
    variables = {"HOLD": str(hold), **(variables or {})}
    with started(folder, *arguments, variables=variables, program=program) as command:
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
        assert ended.status == 130 and "Stopped without saving" in ended.stderr
        assert "A second Ctrl-C ends it at once" in ended.stderr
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
    arguments = *two_rank_job, "train.max_restarts=0"
    with held_in_a_step(tmp_path, *arguments, ranks=2) as (command, hold):
        os.kill(int((hold / "held-1").read_text().split()[0]), signal.SIGKILL)
        ended = command.ended()
        assert ended.status == 1 and "rank 1 was killed by signal 9" in ended.stderr
        if kills_for_memory() is not None:
            assert "not by the system's out-of-memory killer" in ended.stderr
            assert "needs about" not in ended.stderr
        else:
            assert "A rank needs about" in ended.stderr
        assert not command.processes()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dataset.workers=1", "env.FRESH_PROCESS=1"])
@pytest.mark.parametrize("under", [(), ("nohup",)])
def test_a_closed_terminal_saves_the_run_unless_it_is_under_nohup(tmp_path, how, under):
    arguments, program = (*ONE_RANK, how, "run_dir=run"), (*under, *LAUNCHER)
    with held_in_a_step(tmp_path, *arguments, ranks=1, program=program) as (command, hold):
        os.killpg(command.process.pid, signal.SIGHUP)
        let_signal_arrive()
        (hold / "go").touch()
        assert command.ended().status == (0 if under else 128 + signal.SIGHUP)
    step = summary(tmp_path / "run")["step"]
    assert (step == 8) == bool(under) and (tmp_path / f"run/checkpoints/step_{step}").is_dir()
