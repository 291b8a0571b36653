"""checkpoint.mirror, against an S3 server on loopback and against unbroken runs."""

import json
import logging
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from launcher.cli import resume as resume_command
from launcher.cli import train as train_command
from launcher.cli.compose import compose_config
from launcher.cli.resume import branch_config
from launcher.errors import TrainingError, UserError
from launcher.launch.resuming import open_run
from launcher.store.manifest import checkpoint_folders, find_checkpoint
from launcher.store.tensors import CheckpointReader
from tests.launch.commands import SMALL, contents, launch, metrics, started, summary, wait_until
from tests.launch.runs import QUICK, SHAPE
from tests.launch.test_nodes import JOB, two_nodes

pytestmark = pytest.mark.slow

# Then a download and an upload each outlast parallel.timeout_minutes.
IS_STORE_SLOW = bool(os.environ.get("SLOW_STORE"))
rarely = pytest.mark.skipif(
    not (os.environ.get("WHOLE_MIRROR") or IS_STORE_SLOW), reason="needs WHOLE_MIRROR=1"
)
RUN = (*SHAPE, "train.steps=6", "checkpoint.every=2", "model.dropout=0.1", "run_dir=run")


@pytest.fixture
def mirrored(store):
    return (*RUN, f"checkpoint.mirror={store.url}/run")


def steps_here(run="run"):
    return sorted(int(folder.name[5:]) for folder in checkpoint_folders(Path(run)))


def steps_there(store, run="run"):
    """By the files, and not by the index."""
    manifests = store.files.glob(f"{store.url}/{run}/checkpoints/step_*/manifest.json")
    return sorted(int(name.split("/")[-2][5:]) for name in manifests)


def assert_same_run(one, other):
    one, other = Path(one), Path(other)
    assert metrics(one) == metrics(other)
    ours, theirs = (CheckpointReader(*find_checkpoint(run)) for run in (one, other))
    assert ours.manifest.shapes == theirs.manifest.shapes
    assert all(ours.read(key).equal(theirs.read(key)) for key in ours.manifest.shapes)


def test_a_run_whose_folder_was_deleted_resumes_bit_for_bit(runs, store, mirrored):
    runs.start(*RUN, "run_dir=unbroken")
    runs.start(*mirrored, "train.stop_after_steps=4")
    shutil.rmtree("run")
    runs.start(*mirrored)
    assert_same_run("run", "unbroken")
    starts = json.loads(Path("run/provenance.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, 4]
    assert steps_there(store) == [4, 6]
    # Any tool can download it, and that is a run.
    store.files.get(f"{store.url}/run", "by_hand", recursive=True)
    assert_same_run("by_hand", "unbroken")
    assert summary(Path("by_hand")) == summary(Path("run"))
    assert contents(Path("by_hand/tokenizer")) == contents(Path("run/tokenizer"))


def test_a_store_that_fails_in_mid_upload_leaves_the_earlier_copy(runs, store, mirrored):
    given = (*mirrored, "checkpoint.keep=1", "checkpoint.mirror_wait_minutes=0.05")
    runs.start(*RUN, "run_dir=unbroken")
    runs.start(*mirrored, "checkpoint.keep=1", "train.stop_after_steps=2")
    store.refuses = lambda method, path: method == "PUT" and path.endswith("/manifest.json")
    with pytest.raises(TrainingError, match="has copied step 2"):
        runs.start(*given)
    assert summary(Path("run"))["status"] == "finished"
    assert steps_here() == [4, 6]
    store.come_back()
    shutil.rmtree("run")
    runs.start(*mirrored, "checkpoint.keep=1")
    assert_same_run("run", "unbroken")
    assert steps_here() == steps_there(store) == [6]


def test_a_store_that_is_down_stops_only_a_folder_without_a_checkpoint(runs, store, mirrored):
    runs.start(*mirrored, "train.stop_after_steps=1")
    before = store.contents()
    store.go_down()
    with pytest.raises(UserError, match="the mirror may have one"):
        runs.start(*mirrored, "run_dir=bare")
    assert not Path("bare").exists()
    given = (*mirrored, "checkpoint.every=1", "checkpoint.keep_every=3")
    with pytest.raises(TrainingError, match="same command copies the rest"):
        runs.start(*given, "checkpoint.mirror_wait_minutes=0.01")
    assert steps_here() == [2, 3, 4, 5, 6]
    store.come_back()
    assert store.contents() == before
    runs.start(*given)
    assert steps_here() == [3, 5, 6]
    assert {3, 5, 6} <= set(steps_there(store))


def test_another_runs_mirror_is_refused_and_left_alone(runs, store, mirrored):
    runs.start(*mirrored, "train.stop_after_steps=4")
    runs.start(*RUN, "run_dir=other", "train.seed=7", "train.stop_after_steps=2")
    store.files.pipe(f"{store.url}/papers/draft.txt", b"mine")
    before = store.contents()
    store.requests.clear()
    for changes, message in [
        (
            ["run_dir=new", "train.seed=7"],
            r"(?s)train\.seed: 1234 -> 7.*another checkpoint\.mirror",
        ),
        (["run_dir=other", "train.seed=7"], "holds another run"),
        (["run_dir=new", "checkpoint.branch_from=run/checkpoints/step_4"], "not a branch of"),
        (["run_dir=new", f"checkpoint.mirror={store.url}/papers"], "holds other files"),
        (["run_dir=new", "checkpoint.mirror=s3://no-such-bucket/run"], "bucket does not exist"),
        (["run_dir=new", "checkpoint.mirror=nonsense://a/b"], "nonsense"),
        (["run_dir=new", f"checkpoint.mirror=file://{Path.cwd()}/unmounted/run"], "Mount"),
        (["run_dir=new", f"checkpoint.mirror=file://{Path.cwd()}/new/copy"], "within the other"),
    ]:
        with pytest.raises(UserError, match=message):
            runs.start(*mirrored, *changes)
        assert not Path("new").exists()
    assert not [path for _, path in store.requests if path.endswith(".safetensors")]
    assert store.contents() == before
    branch = branch_config(Path("run/checkpoints/step_4").absolute(), ["run_dir=new"])
    assert branch.checkpoint.mirror is None and "mirror" in branch.warnings[-1]


def test_a_folder_behind_its_mirror_catches_up_and_one_ahead_is_copied(runs, store, mirrored):
    runs.start(*RUN, "run_dir=unbroken")
    runs.start(*mirrored, "train.stop_after_steps=1")
    runs.start(*mirrored, "run_dir=second", "train.stop_after_steps=3")
    runs.start(*mirrored, "train.stop_after_steps=4")
    starts = json.loads(Path("run/provenance.json").read_text())["starts"]
    assert [start["step"] for start in starts] == [0, 1, 3]
    runs.start(*RUN, "run_dir=second")
    runs.start(*mirrored, "run_dir=second")
    assert steps_there(store)[-1] == 6
    with open_run(compose_config([*QUICK, *mirrored])) as run:
        assert run.finished["step"] == 6
    assert_same_run("run", "unbroken")


def test_damage_on_either_side_is_mended_from_the_other(runs, store, mirrored, caplog):
    runs.start(*mirrored)
    shutil.copytree("run", "whole")
    [file] = Path("run/checkpoints/step_6").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:100])
    runs.start(*mirrored)
    assert len(json.loads(Path("run/provenance.json").read_text())["starts"]) == 1
    assert_same_run("run", "whole")

    store.files.pipe(f"{store.url}/{file}", file.read_bytes()[::-1])
    shutil.rmtree("run")
    with caplog.at_level(logging.WARNING):
        runs.start(*mirrored)
    assert "does not match its checksum. Using step_4" in caplog.text
    assert_same_run("run", "whole")
    assert store.files.cat_file(f"{store.url}/{file}") == file.read_bytes()


@rarely
def test_a_lora_run_comes_back_without_its_base(runs, store, monkeypatch):
    runs.start(*SHAPE, "train.steps=2", "dataset.seq_length=256", "run_dir=base")
    lora = (*QUICK, "dataset.seq_length=256", "finetune=lora", "checkpoint.init_from=base")
    lora += ("train.steps=4",)
    mirror = f"checkpoint.mirror={store.url}/lora"
    runs.start(*lora, "run_dir=unbroken")
    runs.start(*lora, "run_dir=run", mirror, "train.stop_after_steps=2")
    shutil.rmtree("base"), shutil.rmtree("run")
    monkeypatch.setattr("launcher.launch.start.train_from_command", runs.go)
    monkeypatch.setattr(resume_command, "train_from_command", runs.go)
    train_command.main([*lora, "run_dir=run", mirror])
    assert_same_run("run", "unbroken")
    assert resume_command.main(["again", mirror])["status"] == "finished"
    assert_same_run("again", "run")
    assert find_checkpoint(Path("again"))[1].base.is_relative_to("again/checkpoints")


@rarely
def test_a_branch_comes_back_without_its_parent(runs, store, monkeypatch):
    runs.start(*RUN, "checkpoint.keep=null", "run_dir=parent")
    monkeypatch.setattr(resume_command, "train_from_command", runs.go)
    given = ["parent/checkpoints/step_2", "run_dir=branch", f"checkpoint.mirror={store.url}/b"]
    resume_command.main([*given, "train.stop_after_steps=3"])
    Path("parent").rename("unbroken"), shutil.rmtree("branch")
    resume_command.main(given)
    assert_same_run("branch", "unbroken")


def test_two_ranks_copy_on_a_stop_signal_and_secrets_stay_behind(store, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    secret = store.variables["AWS_SECRET_ACCESS_KEY"]
    given = (*SMALL, "train.steps=100000", "parallel.nproc=2", "run_dir=run")
    given += (f"checkpoint.mirror={store.url}/run", f"+env.AWS_SECRET_ACCESS_KEY={secret}")
    lines = tmp_path / "run/metrics.jsonl"
    with started(tmp_path, *given) as command:
        command.wait_for(lambda: lines.exists() and lines.stat().st_size)
        # As Slurm does.
        for process in command.processes():
            if "launcher.launch.agent" not in process.cmdline():
                process.send_signal(signal.SIGTERM)
        ended = command.ended()
        assert ended.status == 128 + signal.SIGTERM, ended.output
        wait_until(lambda: not command.processes(), seconds=20)
    assert steps_there(store)[-1] == summary(tmp_path / "run")["step"]
    assert not [name for name, data in store.contents().items() if secret.encode() in data]


@rarely
def test_two_nodes_wait_for_the_restore_and_the_last_copy(store, tmp_path):
    def arguments(node):
        own = (f"parallel.node_rank={node}", "run_dir=run", mirror)
        return (*JOB, *own, *["parallel.timeout_minutes=0.5"] * IS_STORE_SLOW)

    def answer_slowly(method, path):
        if path.endswith("rank_00000_part_0.safetensors") and method in waiting:
            waiting.remove(method)
            time.sleep(35 * IS_STORE_SLOW)

    mirror, waiting = f"checkpoint.mirror={store.url}/run", {"GET", "PUT"}
    launch(tmp_path, *JOB[:-2], mirror, "run_dir=lost", "train.stop_after_steps=3")
    store.refuses = answer_slowly
    patient_client = {"FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": 120}})}
    with two_nodes(tmp_path, arguments, patient_client) as nodes:
        for ended in [node.ended() for node in nodes]:
            assert ended.status == 0, ended.output
    assert not waiting and steps_there(store) == [3, 8]
    speeds = metrics(tmp_path / "run", "tokens_per_s")
    assert speeds[:3] == metrics(tmp_path / "lost", "tokens_per_s") and len(speeds) == 8


@rarely
def test_each_job_of_a_sweep_finds_its_own_copy_under_another_number(store, tmp_path):
    given = ("-m", *SMALL, "train.steps=4", "run_dir=sweep", f"checkpoint.mirror={store.url}/s")
    given += ("sweep.halving=2",)
    launch(tmp_path, *given, "optimizer.lr=0.01,0.02")
    (tmp_path / "sweep").rename(tmp_path / "first")
    ended = launch(tmp_path, *given, "optimizer.lr=0.02,0.01")
    assert "== Job" not in ended.output
    assert_same_run(tmp_path / "sweep/0", tmp_path / "first/1")
    assert_same_run(tmp_path / "sweep/1", tmp_path / "first/0")
    assert "pruned" in (tmp_path / "sweep/sweep.csv").read_text()
