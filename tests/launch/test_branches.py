"""Branches: a run of its own that goes on from another run's checkpoint."""

import csv
import errno
import json
import os
import re
import shlex
import shutil

import pytest
import torch

from launcher.__main__ import main
from launcher.checkpoint.run_folder import run_folder_of
from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.cli.resume import branch_config, resumed_config
from launcher.errors import UserError
from launcher.launch.keys import with_absolute_paths
from launcher.launch.resuming import begin_training, open_run
from launcher.store.manifest import checkpoint_folders
from tests.compatibility.release import recorded, same_losses, unpack
from tests.launch.commands import SMALL, contents, launch, metrics, summary
from tests.support import manual
from tests.support.configs import saved_tensors

PARENT = (
    *("model.num_layers=2", "model.dropout=0.1", "dataset.seq_length=16", "train.device=cpu"),
    *("optimizer=fused_ema_adamw", "train.steps=8", "train.eval_batches=1"),
    *("train.batch_schedule=[[1,2],[5,4]]", "dataset.return_document_ids=true"),
    *("checkpoint.every=2", "checkpoint.keep=1", "checkpoint.keep_every=3"),
    *("logging.profile=[1,1]", "env.WANDB_RUN_ID=first"),
)


@pytest.fixture(scope="module")
def start(train):
    """As the command does, but on ranks that are already there."""

    def started(config):
        with open_run(with_absolute_paths(config)) as run:
            if run.finished is not None:
                return run.finished
            begin_training(run.config)
            return train(run.config)

    return started


@pytest.fixture(scope="module")
def parent(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    start(compose_config([*PARENT, f"run_dir={folder}"]))
    return folder


def branch(parent, step, folder, *overrides):
    return branch_config(parent / f"checkpoints/step_{step}", [f"run_dir={folder}", *overrides])


def steps_kept(run_dir):
    return [int(folder.name[5:]) for folder in checkpoint_folders(run_dir)]


def test_keep_every_saves_its_steps_and_spares_them(parent):
    assert steps_kept(parent) == [8, 6, 3]


def test_another_keep_every_spares_what_the_earlier_one_kept(start, parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "copy")
    start(resumed_config(copy, ["train.steps=11", "checkpoint.keep_every=5"]))
    assert steps_kept(copy) == [11, 10, 6, 3]


def test_a_branch_does_not_report_its_parents_validation_loss(start, parent, tmp_path):
    assert summary(parent)["val_loss"] is not None
    result = start(branch(parent, 8, tmp_path / "new", "train.steps=9", "train.eval_batches=0"))
    assert result["val_loss"] is None and result["val_loss_ema"] is None


def test_a_link_to_a_checkpoint_leads_to_its_run(parent, tmp_path):
    link = tmp_path / "best"
    link.symlink_to(parent / "checkpoints/step_3")
    assert evaluation_config(link, [], "raw").run_dir == str(parent)
    with open_run(branch_config(link, [f"run_dir={tmp_path / 'new'}"])):
        assert metrics(tmp_path / "new") == metrics(parent)[:3]


def test_checkpoints_on_another_disk_keep_their_run(parent, tmp_path):
    run, disk = shutil.copytree(parent, tmp_path / "run"), tmp_path / "disk"
    disk.mkdir()
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(disk / "checkpoints"))
    assert run_folder_of(run / "checkpoints/step_3") == run


@pytest.mark.engine
def test_a_branch_repeats_its_parent_and_leaves_it_untouched(start, parent, tmp_path):
    before = contents(parent, but=())
    start(branch(parent, 3, tmp_path / "new", "checkpoint.keep_every=null"))
    assert metrics(tmp_path / "new") == metrics(parent)
    # Training from the start would give the same losses, but not the same speeds.
    speeds = metrics(tmp_path / "new", "tokens_per_s"), metrics(parent, "tokens_per_s")
    assert [ours == theirs for ours, theirs in zip(*speeds, strict=True)] == [1] * 3 + [0] * 5
    torch.testing.assert_close(
        saved_tensors(tmp_path / "new"), saved_tensors(parent), rtol=0, atol=0
    )
    assert (tmp_path / "new/documents.jsonl").read_text() == (
        parent / "documents.jsonl"
    ).read_text()
    assert steps_kept(tmp_path / "new") == [8] and not summary(tmp_path / "new")["warnings"]
    assert contents(parent, but=()) == before


@pytest.mark.slow
def test_a_branch_outlives_its_parent_on_a_disk_without_links(start, parent, tmp_path, monkeypatch):
    def no_link(*_):
        raise OSError(errno.EXDEV, "another device")

    monkeypatch.setattr(os, "link", no_link)
    copy = shutil.copytree(parent, tmp_path / "parent")
    start(branch(copy, 3, tmp_path / "new", "train.stop_after_steps=5"))
    shutil.rmtree(copy)
    start(branch(copy, 3, tmp_path / "new"))
    assert metrics(tmp_path / "new") == metrics(parent)
    start(branch(tmp_path / "new", 6, tmp_path / "grandchild", "parallel.tensor=2"))
    assert metrics(tmp_path / "grandchild", "step") == list(range(1, 9))
    record = json.loads((tmp_path / "grandchild/provenance.json").read_text())
    assert [each["step"] for each in record["starts"]] == [0, 3, 5, 6]


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (4, "", "no checkpoint here. That run has step_8, step_6, step_3"),
        (4, "checkpoint.mirror=file://TMP/copy", "(?s)That run has step_8.*holds no checkpoint"),
        (8, "", "has nothing to train"),
        (3, "optimizer.lr=0.5", r"optimizer.lr: .* -> 0.5"),
        (3, "checkpoint.branch_steps=2 train.steps=9", "ends the run at step 5"),
        (3, "checkpoint.branch_from=elsewhere", "first argument names the checkpoint"),
        (6, "train.batch_schedule=[[1,4]]", r"'train.batch_schedule=\[\[1,2\],\[5,4\],\[7,4\]\]'"),
        (3, "logging.wandb=true env.WANDB_RUN_ID=first", "WANDB_RUN_ID: first is the parent's"),
        (6, "train.epochs=0.0001", "has none to train. Add train.epochs=1"),
    ],
)
def test_a_refused_branch_leaves_no_folder(start, parent, tmp_path, step, overrides, message):
    with pytest.raises(UserError, match=message):
        given = overrides.replace("TMP", str(tmp_path)).split()
        start(branch(parent, step, tmp_path / "new", *given))
    assert not (tmp_path / "new").exists()


def test_a_branch_of_a_run_that_stopped_gaining_trains(start, tmp_path):
    # The loss falls, so by this mode each evaluation is worse than the first.
    stop = ("train.early_stop=1", "train.eval_every=1", "checkpoint.best_mode=max")
    given = (*SMALL, *stop, "checkpoint.keep_best=false", f"run_dir={tmp_path / 'parent'}")
    step = start(compose_config(given))["step"]
    assert start(branch(tmp_path / "parent", step, tmp_path / "new"))["step"] > step


def test_a_branch_needs_a_folder_of_its_own(start, parent, tmp_path):
    before = contents(parent, but=())
    other = shutil.copytree(parent, tmp_path / "other")
    with pytest.raises(UserError, match="Add run_dir=NEW"):
        branch_config(parent / "checkpoints/step_3", [])
    with pytest.raises(UserError, match=r"make that argument a checkpoint, such as .*step_8"):
        resumed_config(parent, [f"run_dir={tmp_path / 'new'}"])
    for folder in (parent, parent / "checkpoints/step_4"):
        with pytest.raises(UserError, match="belongs to the parent run"):
            start(branch(parent, 3, folder))
    with pytest.raises(UserError, match="not a branch of"):
        start(branch(parent, 3, other))
    assert contents(parent, but=()) == contents(other, but=()) == before


def test_a_damaged_checkpoint_is_refused_and_no_other_is_taken(start, parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    (tensors,) = copy.glob("checkpoints/step_6/*.safetensors")
    tensors.write_bytes(tensors.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match="does not match its checksum"):
        start(branch(copy, 6, tmp_path / "new"))
    assert not (tmp_path / "new").exists() and steps_kept(copy) == [8, 6, 3]


def test_a_branch_may_change_what_is_allowed(start, parent, tmp_path):
    changes = ("train.batch_schedule=[[1,2],[5,4],[7,8]]", "checkpoint.branch_steps=3")
    allowed = "checkpoint.allow_changes=[train.batch_schedule]"
    start(branch(parent, 6, tmp_path / "new", *changes, allowed))
    assert metrics(tmp_path / "new", "global_batch_size")[5:] == [4, 8, 8, 8]
    start(resumed_config(tmp_path / "new", ["train.steps=10"]))
    assert summary(tmp_path / "new")["step"] == 10


def test_plan_refuses_what_the_branch_would(parent, capsys):
    words = ["plan", *PARENT, f"checkpoint.branch_from={parent}/checkpoints/step_3"]
    assert main(words) == 0 and "Branch" in capsys.readouterr().out
    assert main([*words, "train.seed=5"]) == 2
    # The first was pruned, and a parent that is still training may yet save the second.
    assert [main([*words[:-1], f"{words[-1][:-1]}{step}"]) for step in (4, 9)] == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "change"),
    [
        ("dataset.padded_samples", "train.batch_schedule=[[1,2],[3,62]]"),
        ("finetune.full_shuffle_instruction_dataset", "train.steps=100000"),
    ],
)
def test_a_change_that_reorders_the_samples_is_named(start, tmp_path, option, change):
    settings = [*SMALL[:2], "finetune=sft", "dataset.seq_length=64", "train.batch_schedule=[[1,2]]"]
    settings += [f"{option}=true", "train.steps=3", "train.eval_batches=0", f"run_dir={tmp_path}"]
    settings += ["train.device=cpu", "checkpoint.allow_changes=[train.batch_schedule]"]
    start(compose_config([*settings, "train.stop_after_steps=1"]))
    for stop, changes in (2, []), (3, [change]):
        result = start(compose_config([*settings, *changes, f"train.stop_after_steps={stop}"]))
        assert any(line.startswith(option) for line in result["warnings"]) == bool(changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "lora_on_run"])
def test_a_run_of_the_release_can_be_branched(start, tmp_path, name):
    released = unpack(tmp_path / "released")
    before = contents(released / name, but=())
    start(branch(released / name, 2, tmp_path / "new"))
    assert metrics(tmp_path / "new") == same_losses(recorded("stopped_runs")[name]["losses"])
    assert contents(released / name, but=()) == before


@pytest.mark.slow
def test_the_manuals_decays_equal_whole_runs_of_their_length(start, tmp_path):
    script = manual.example("long-runs.md", "run_dir=runs/stable").replace("\\\n", "")
    stable, sweep = (shlex.split(line, comments=True)[3:] for line in script.splitlines())
    # The manual's steps, divided by 20.
    stable, sweep = (
        [re.sub(r"\d+0\b", lambda n: str(int(n[0]) // 20), word) for word in words]
        for words in (stable, sweep)
    )
    start(compose_config([*stable, *SMALL, f"run_dir={tmp_path / 'runs/stable'}"]))
    before = contents(tmp_path / "runs/stable", but=())
    launch(tmp_path, *sweep)
    with (tmp_path / "runs/decays/sweep.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(int(row["step"]) for row in rows if row["status"] == "finished") == [13, 23]
    assert contents(tmp_path / "runs/stable", but=()) == before

    start(compose_config([*stable, *SMALL, "train.steps=13", f"run_dir={tmp_path / 'whole'}"]))
    assert metrics(tmp_path / "runs/decays/0") == metrics(tmp_path / "whole")
    assert "already finished" in launch(tmp_path, *sweep).output
    launch(tmp_path, "resume", "runs/stable/checkpoints/step_10", "run_dir=one", "train.steps=13")
    assert metrics(tmp_path / "one") == metrics(tmp_path / "whole")
