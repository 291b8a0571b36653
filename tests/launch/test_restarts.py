"""A run that starts itself again after a dead or hung rank, and the failures that it leaves be."""

import json
import math
import os
import random
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from launcher import Config
from launcher.checkpoint.restarts import History, Restart, record_restarts
from launcher.errors import TrainingError, UserError
from launcher.launch import hangs, notes, restarting
from launcher.launch.job import Failure, Job
from launcher.launch.processes import StopSignals
from launcher.store.manifest import find_checkpoint
from launcher.store.tensors import CheckpointReader
from launcher.train.ranks.pulse import Beat, Pulse, read_beat
from tests.launch.commands import SMALL, launch, metrics, started, summary, wait_until
from tests.launch.test_cluster import slurm_step
from tests.launch.test_nodes import free_port
from tests.support.configs import small_config

RUN = (
    *(*SMALL, "train.loss=tests.launch.planned_faults:loss", "model.dropout=0.1"),
    *("optimizer=fused_ema_adamw", "checkpoint.every=2", "checkpoint.keep=1"),
)
# Long enough for ranks that start together to meet on a busy machine.
SHORT_TIMEOUT = "parallel.timeout_minutes=0.2"
WHOLE_SOAK = bool(os.environ.get("WHOLE_SOAK"))


def fault(kind, step, rank=0, place="step"):
    return {"kind": kind, "step": step, "rank": rank, "place": place}


def plan_faults(folder, *faults):
    (folder / "struck").mkdir(exist_ok=True)
    for mark in (folder / "struck").iterdir():
        mark.unlink()
    (folder / "faults.json").write_text(json.dumps(faults))


def assert_same_run(first, second):
    for key in ("step", "loss", "grad_norm"):
        assert metrics(first, key) == metrics(second, key)
    ours, theirs = (CheckpointReader(*find_checkpoint(run)) for run in (first, second))
    assert all(torch.equal(ours.read(key), theirs.read(key)) for key in theirs.manifest.shapes)


def on_two_nodes(folder, *arguments, numbered_by="user"):
    """How each node's command ends. One that is killed is started again, as by its machine."""
    arguments += ("parallel.nnodes=2", "parallel.master_addr=127.0.0.1")
    arguments += (f"parallel.master_port={free_port()}",)
    with ExitStack() as stack:
        every = []

        def start(node):
            own = [f"parallel.node_rank={node}"] * (numbered_by == "user")
            variables = slurm_step(tasks=2, nodes=2, task=node) if numbered_by == "Slurm" else {}
            variables["GLOO_SOCKET_IFNAME"] = "lo"
            command = started(folder, *arguments, *own, variables=variables)
            every.append(stack.enter_context(command))
            return every[-1]

        nodes = [start(0), start(1)]

        def have_ended():
            for node, command in enumerate(nodes):
                if command.process.poll() == -signal.SIGKILL:
                    nodes[node] = start(node)
            return all(command.process.returncode is not None for command in nodes)

        wait_until(have_ended, seconds=1800 if WHOLE_SOAK else 240)
        wait_until(lambda: not any(command.processes() for command in every), seconds=20)
        return [command.ended() for command in nodes]


def soak_faults(count, seed, kinds):
    """At different steps, and close enough that some restarts follow with no save between."""
    chance, faults, step = random.Random(seed), [], 0
    sorts = [(kind, place) for kind in kinds for place in ("step", "save")]
    while len(faults) < count:
        chance.shuffle(sorts)
        for kind, place in sorts:
            step += chance.randint(1, 3)
            step += step % 2 if place == "save" else 0
            faults.append(fault(kind, step, chance.randrange(2), place))
    return faults[:count]


SHORT_SOAKS = {
    "nodes": [fault("freeze", 4, 0, "save"), fault("drop", 5, 0)],
    "submitit_local": [fault("kill", 3, 0)],
}


@pytest.fixture(scope="module")
def steps():
    return 80 if WHOLE_SOAK else 6


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("unbroken")
    plan_faults(folder)
    launch(folder, *RUN, f"train.steps={steps}", "parallel.nproc=2", "run_dir=run")
    assert summary(folder / "run")["restarts"] == 0
    return folder / "run"


@pytest.mark.slow
@pytest.mark.parametrize("where", ["nodes", "submitit_local"])
def test_a_soak_of_faults_ends_as_the_unbroken_run(tmp_path, unbroken, steps, where):
    """WHOLE_SOAK=SEED makes it 20 faults."""
    faults, arguments = SHORT_SOAKS[where], (*RUN, SHORT_TIMEOUT, f"train.steps={steps}")
    if WHOLE_SOAK:
        kinds = ["kill", "freeze", *["drop"] * (where == "nodes")]
        faults = soak_faults(20, os.environ["WHOLE_SOAK"], kinds)
    plan_faults(tmp_path, *faults)
    if where == "nodes":
        # With no run_dir, so a node that returns has to learn it from the other.
        for ended in on_two_nodes(tmp_path, *arguments):
            assert ended.status == 0 and "Traceback" not in ended.output, ended.output
        [run_dir] = (tmp_path / "runs").iterdir()
        for rank in {each["rank"] for each in faults if each["kind"] == "freeze"}:
            assert f"rank {rank} is not answering" in (run_dir / "train.log").read_text()
    else:
        arguments += ("hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
        with started(tmp_path, *arguments, "run_dir=sweep") as command:
            wait_until(lambda: command.process.poll() is not None, 1800 if WHOLE_SOAK else 240)
            assert command.ended().status == 0, command.ended().output
            wait_until(lambda: not command.processes(), seconds=20)
        run_dir = tmp_path / "sweep/0"
    assert len(list((tmp_path / "struck").iterdir())) == len(faults)
    assert summary(run_dir)["restarts"] == len(faults)
    restarts = json.loads((run_dir / "restarts.json").read_text())["restarts"]
    assert [each["step"] for each in restarts] == [each["step"] for each in faults]
    assert_same_run(run_dir, unbroken)


@pytest.mark.slow
def test_a_rank_that_hangs_on_one_machine_is_named_and_restarted(tmp_path, unbroken, steps):
    plan_faults(tmp_path, fault("hang", 4, rank=1))
    arguments = (*RUN, SHORT_TIMEOUT, f"train.steps={steps}", "parallel.nproc=2", "run_dir=run")
    ended = launch(tmp_path, *arguments)
    assert "(planned_faults.py, line" in ended.stderr.partition("rank 1 is in ")[2]
    assert "Restarting from the checkpoint of step 2" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_slurms_nodes_both_restart_after_a_kill_and_both_end_at_the_users_exception(tmp_path):
    plan_faults(tmp_path, fault("kill", 2, rank=0), fault("raise", 3, rank=1))
    for ended in on_two_nodes(tmp_path, *RUN, "train.steps=6", "run_dir=run", numbered_by="Slurm"):
        assert ended.status == 1 and "the user's code broke" in ended.stderr, ended.output
        assert ended.stderr.count("Restarting") == 1 and "killed by signal 9" in ended.stderr


@pytest.mark.slow
def test_one_rank_restarts_after_a_hang_and_resets_its_optimizer_once(tmp_path):
    plan_faults(tmp_path)
    launch(tmp_path, *RUN, "train.steps=8", "train.stop_after_steps=2", "run_dir=run")
    shutil.copytree(tmp_path / "run", tmp_path / "unbroken")
    launch(tmp_path, "resume", "unbroken", "checkpoint.load_optimizer=false")

    # The first fault comes before a new checkpoint, so the reset is still due after it.
    slow = fault("dawdle", 8, place="save"), fault("dawdle", 8, place="evaluation")
    plan_faults(tmp_path, fault("kill", 3), fault("hang", 6), *slow)
    again = ("checkpoint.load_optimizer=false", "train.max_restarts=1")
    arguments = ("resume", "run", *again, "parallel.timeout_minutes=0.02")
    ended = launch(tmp_path, *arguments, variables={"DAWDLE_SECONDS": "2"})
    assert "step 6 has not ended for" in ended.stderr
    assert ended.stderr.count("optimizer state and EMA start anew") == 2
    assert len(list((tmp_path / "struck").iterdir())) == 4
    assert summary(tmp_path / "run")["restarts"] == 2
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
def test_the_time_limit_counts_from_the_first_start(tmp_path):
    """A start that began its own count would run on, unless it took the whole limit to begin."""
    plan_faults(tmp_path, fault("hang", 1))
    arguments = (*RUN, "train.max_restarts=1", "train.time_limit_minutes=0.15", "run_dir=run")
    with started(tmp_path, *arguments, "train.steps=6") as command:
        due = time.monotonic() + 11
        mark = tmp_path / "struck/0"
        command.wait_for(lambda: mark.exists() and mark.read_text() and time.monotonic() > due)
        os.kill(int(mark.read_text()), signal.SIGKILL)
        assert command.ended().status == 0
    ended = summary(tmp_path / "run")
    assert (ended["status"], ended["step"], ended["restarts"]) == ("stopped", 1, 1)


SERVICE_THAT_GOES_DOWN = """\
from types import SimpleNamespace
from unittest.mock import Mock

MlflowException = ConnectionError
set_experiment = log_params = log_metrics = flush_async_logging = end_run = Mock()

def start_run(run_id=None, run_name=None):
    if run_id:
        raise ConnectionError("the server is down")
    return SimpleNamespace(info=SimpleNamespace(run_id="first"))
"""


@pytest.mark.slow
def test_a_tracker_that_is_down_ends_a_users_resume_but_not_a_restart(tmp_path):
    (tmp_path / "mlflow.py").write_text(SERVICE_THAT_GOES_DOWN)
    plan_faults(tmp_path, fault("kill", 3))
    arguments = (*RUN, "train.steps=6", "train.max_restarts=1", "logging.mlflow=true")
    launch(tmp_path, *arguments, "train.stop_after_steps=4", "run_dir=run")
    ended = summary(tmp_path / "run")
    assert (ended["step"], ended["restarts"]) == (4, 1)
    assert any("logging.mlflow: the server is down" in text for text in ended["warnings"])

    with started(tmp_path, "resume", "run") as command:
        refused = command.ended()
    assert refused.status == 2 and "the server is down" in refused.stderr


class Starts:
    """Stands in for the ranks. Each start saves a step or none, and ends as the test says."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.jobs, self.signals = folder, [], StopSignals()
        monkeypatch.setattr(restarting, "supervise", self._start)
        monkeypatch.setattr(restarting, "checkpoint_folders", lambda _: iter(self._saved))
        monkeypatch.setattr(restarting, "CAUSE_SECONDS", 0)

    def run(self, *endings, history=None, several_parents=False, mirror=None, **train):
        self._endings, self._saved, self.jobs = iter(endings), [], []
        history = history or History(run_dir=str(self.folder), first_step=0)
        details = {"history": history, "may_restart": True, "rank_opens_folder": several_parents}
        job = Job.of(Config(train=train, checkpoint={"mirror": mirror}), **details)
        return restarting.run_with_restarts(job, {}, None, self.signals)

    def _start(self, job, *_):
        self.jobs.append(job)
        saved_step, failure = next(self._endings, (0, {"status": "finished"}))
        self._saved = [Path(f"step_{saved_step}")] * bool(saved_step)
        return failure, job.history


@pytest.fixture
def starts(tmp_path, monkeypatch):
    return Starts(tmp_path, monkeypatch)


def lost(step):
    return Failure("lost", ["rank 1 was killed"], step=step)


def test_only_restarts_with_no_new_checkpoint_between_them_count(starts):
    endings = [(saved, lost(saved + n)) for saved in (0, 10, 20) for n in (1, 2, 3)]
    assert starts.run(*endings) == {"status": "finished"}
    assert len(starts.jobs[-1].history.restarts) == 9
    with pytest.raises(TrainingError, match=r"killed.\n3 restart\(s\) have brought no new"):
        starts.run(*endings, (20, lost(None)))


@pytest.mark.parametrize(
    ("endings", "said"),
    [
        ([(0, Failure("user", ["a wrong key"]))], "a wrong key"),
        ([(0, Failure.of(TrainingError("the loss is nan"), "1"))], "is nan"),
        ([(0, Failure.of(ZeroDivisionError("their own"), "1"))], "their own"),
        ([(0, Failure.of(SystemExit("their own"), "1"))], "their own"),
        ([(4, lost(7)), (4, lost(5)), (6, lost(7))], "second failure at step 7"),
    ],
)
def test_what_is_not_retried(starts, endings, said):
    with pytest.raises((UserError, TrainingError), match=said):
        starts.run(*endings)
    assert len(starts.jobs) == len(endings)


@pytest.mark.parametrize(
    ("key", "step"),
    [
        ("train.stop_after_steps=2", 2),
        ("train.stop_after_share=0.5", 3),
        ("train.callbacks=[tests.support.callbacks:Diary]", 5),
    ],
)
def test_a_restart_does_not_train_past_a_stop(starts, tmp_path, one_rank, key, step):
    one_rank.train(small_config(tmp_path, "train.steps=6", key))
    (tmp_path / "summary.json").unlink()
    with pytest.raises(TrainingError, match=f"saved at step {step}, where it was to stop"):
        starts.run((step, lost(step)))
    # An earlier command's stop is no reason.
    later = History(run_dir=str(tmp_path), first_step=step)
    assert starts.run((step, lost(step + 1)), history=later) == {"status": "finished"}


def test_a_fault_of_the_device_is_retried_but_not_a_kernels_assertion():
    assert Failure.of(torch.AcceleratorError("CUDA error: uncorrectable ECC error"), "1").is_passing
    assert Failure.of(torch.distributed.DistBackendError("NCCL error"), "1").is_passing
    assert not Failure.of(torch.AcceleratorError("device-side assert triggered"), "1").is_passing


def test_a_run_that_was_asked_to_stop_or_has_ended_is_not_restarted(starts, tmp_path):
    starts.signals.received.append(signal.SIGTERM)
    with pytest.raises(TrainingError, match="asked to stop"):
        starts.run((0, lost(1)))
    starts.signals.received.clear()
    (tmp_path / "summary.json").write_text('{"format_version": 1, "status": "stopped"}')
    assert starts.run((2, lost(2)))["status"] == "stopped"
    with pytest.raises(TrainingError, match="has copied no checkpoint"):
        starts.run((2, lost(2)), several_parents=True, mirror="file:///mirror/run")
    # Until this command has trained, that summary is an earlier one's.
    assert (
        starts.run((2, lost(None)), history=History(run_dir=str(tmp_path)))["status"] == "finished"
    )


def test_a_node_heeds_the_notes_of_its_own_command_and_start_only(starts, tmp_path):
    history, echo = (
        History(run_dir=str(tmp_path)),
        (0, Failure("contact", ["lost contact"], step=1)),
    )
    notes.post(replace(history, name="earlier"), Failure("user", ["long ago"]), gives_up=True)
    notes.post(history, lost(2), gives_up=False)
    starts.run(echo, echo, history=history, several_parents=True)
    assert [each.step for each in starts.jobs[-1].history.restarts] == [2, 1]
    notes.post(history, Failure("user", ["a wrong key"]), gives_up=True)
    with pytest.raises(UserError, match=f"on {os.uname().nodename}: a wrong key"):
        starts.run(echo, history=history, several_parents=True)


def test_no_secret_in_a_failure_reaches_the_runs_folder(starts, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_others")
    endings = [(0, Failure(kind, ["sent hf_not_for_others"])) for kind in ("lost", "training")]
    with pytest.raises(TrainingError):
        starts.run(*endings, several_parents=True)
    record_restarts(tmp_path, starts.jobs[-1].history)
    assert ["sent $HF_TOKEN" in path.read_text() for path in tmp_path.iterdir()] == [True] * 4


@pytest.mark.parametrize(
    ("history", "saved_with_reset", "is_spent"),
    [
        (History(), True, False),
        (History(first_step=6), True, False),
        (History(first_step=4), True, True),
        (History(is_repeated=True), True, True),
        (History(is_repeated=True), False, False),
    ],
)
def test_keys_for_one_start_are_spent_by_the_commands_own_checkpoint(
    history, saved_with_reset, is_spent
):
    config = Config(checkpoint={"load_optimizer": False, "allow_changes": ["dataset"]})
    saved = (config if saved_with_reset else Config()).model_dump(mode="json")
    starting = history.for_start_from(SimpleNamespace(step=6, config=saved), config)
    assert starting == (Config() if is_spent else config)


@pytest.mark.parametrize(
    "change",
    [{"checkpoint": {"branch_from": "/decay/checkpoints/step_6"}}, {"dataset": {"path": "/other"}}],
)
def test_a_requeued_job_keeps_those_keys_until_it_has_saved(change):
    config = Config(checkpoint={"load_optimizer": False, "allow_changes": ["dataset"]})
    saved = config.model_dump(mode="json")
    for section, keys in change.items():
        saved[section] |= keys
    manifest = SimpleNamespace(step=6, config=saved)
    assert History(is_repeated=True).for_start_from(manifest, config) == config


def test_a_history_survives_json():
    history = History(restarts=(Restart("now", None, 0, "killed"),))
    assert History.from_json(json.loads(json.dumps(asdict(history)))) == history


def test_a_step_is_allowed_ten_times_the_slowest_for_its_rows(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr("launcher.train.ranks.pulse.time", clock)
    pulse, allowed, now = Pulse(tmp_path / "pulse"), [], 0.0
    for step, rows, seconds in [(5, 4, 0), (6, 4, 8), (7, 4, 1), (8, 16, 1)]:
        with pulse.step(step, rows, is_typical=step > 5):
            allowed.append(read_beat(tmp_path / "pulse").allowed_seconds)
            now += seconds
    assert allowed == [math.inf, math.inf, 80, 320]
    assert read_beat(tmp_path / "pulse") == Beat(4, 8, math.inf, 2.0)


@pytest.mark.parametrize(
    ("allowed", "status", "tick", "found"),
    [
        (5, "running", 1, "step 3 has not ended for 11 s"),
        (20, "running", 1, "step 3 has not ended for 21 s"),
        (math.inf, "sleeping", 1, None),
        (math.inf, "stopped", 1, "rank 0 has been frozen for 11 s"),
        # The whole job is suspended between the looks.
        (40, "running", 3600, None),
    ],
)
def test_what_counts_as_a_hang(monkeypatch, allowed, status, tick, found):
    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=count(0, tick).__next__))
    watch, process = hangs.HangWatch(10), SimpleNamespace(status=lambda: status)
    looks = (watch.look({"0": process}, {"0": Beat(0, 3, allowed, 1)}) for _ in range(30))
    assert next(filter(None, looks), None) == found
