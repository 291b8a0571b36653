import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from itertools import islice

import psutil
import pytest

from launcher.data.batches import workers
from launcher.errors import LostProcessError
from tests.data.support import as_lists, steps_of

OPTIONS = {"global_batch_size": 4, "split": None}


@pytest.mark.engine
@pytest.mark.parametrize("sft", [False, True])
def test_workers_start_early_persist_and_change_no_result(bench, sft):
    alone, helped = (bench.open(None, sft=sft, workers=count, **OPTIONS) for count in (0, 2))
    processes = set(helped.workers.processes)
    assert len(processes) == 2
    # From here on, only the workers' copies can load anything.
    helped.training = None
    assert steps_of(helped, 12, first_sample=460) == steps_of(alone, 12, first_sample=460)
    ours, theirs = (data.evaluation_steps("validation")["demo"] for data in (helped, alone))
    assert [as_lists(step[0]) for step in ours] == [as_lists(step[0]) for step in theirs]
    assert all(process.is_alive() for process in processes)
    helped.close()
    assert not any(process.is_alive() for process in processes)


def test_loading_leaves_the_global_generator_alone(bench):
    import torch

    before = torch.get_rng_state()
    steps_of(bench.open(None, workers=1, **OPTIONS), 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_outlast_a_stop_signal_and_a_killed_one_is_reported(bench):
    data = bench.open(None, workers=2, **OPTIONS)
    steps = data.train_steps()
    for process in data.workers.processes:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.kill(process.pid, number)
    assert len(list(islice(steps, 20))) == 20
    process.kill()
    with pytest.raises(LostProcessError, match="worker died"):
        list(islice(steps, 10_000))
    assert not any(process.is_alive() for process in data.workers.processes)


def test_a_stop_signal_does_not_end_a_worker_that_is_still_starting(monkeypatch):
    start = workers._start_worker

    def signalled_first(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        start(*arguments)

    monkeypatch.setattr(workers, "_start_worker", signalled_first)
    with closing(workers.Workers(abs, 2)) as pool:
        assert list(pool.map([-1, -2, -3])) == [1, 2, 3]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_closing_the_workers_closes_their_pipes():
    def sockets():
        return {each.fd for each in psutil.Process().net_connections("unix")}

    before = sockets()
    with closing(workers.Workers(abs, 2)) as pool:
        pipes = sockets() - before
        assert next(pool.map(range(-9, 0))) == 9
    assert len(pipes) == 2 and not pipes & sockets()


def test_workers_end_with_a_rank_that_is_killed():
    script = (
        "import os; from launcher.data.batches.workers import Workers; w = Workers(abs, 2); "
        "print(*[p.pid for p in w.processes], flush=True); os.kill(os.getpid(), 9)"
    )
    # The workers hold the pipe open, so this returns only when they have ended.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert len(result.stdout.split()) == 2 and result.returncode == -9
    for pid in map(int, result.stdout.split()):
        # A zombie has ended too.
        with suppress(psutil.NoSuchProcess):
            assert not psutil.Process(pid).cmdline()


def run_script(script):
    """In a process of its own, as these faults would be hangs."""
    command = [sys.executable, "-c", f"from launcher.data.batches.workers import Workers\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


KILLED_WHILE_ANSWERING = """
import os, struct
from multiprocessing.connection import Connection

def send_half(pipe, message):
    os.write(pipe.fileno(), struct.pack("!i", 100) + bytes(50))
    os.kill(os.getpid(), 9)

def work(task):
    if task == 3:
        Connection._send_bytes = send_half

list(Workers(work, 2).map(range(9)))
"""


def test_a_worker_that_is_killed_in_the_middle_of_an_answer_is_reported():
    assert "LostProcessError: A loader worker died" in run_script(KILLED_WHILE_ANSWERING).stderr


def test_workers_that_are_never_closed_let_the_rank_exit():
    result = run_script("pool = Workers(abs, 2); print(next(pool.map(range(-9, 0))))")
    assert (result.returncode, result.stdout, result.stderr) == (0, "9\n", "")


def test_a_workers_error_is_raised_in_its_turn_and_the_workers_go_on():
    with closing(workers.Workers(int, 2)) as pool:
        results = pool.map(["1", "x", "3"])
        assert next(results) == 1
        with pytest.raises(ValueError, match="'x'"):
            next(results)
        assert list(pool.map(["4", "5"])) == [4, 5]
