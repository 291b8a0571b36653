"""How `resume` and `eval` combine a stored run with overrides."""

import shutil
from pathlib import Path

import pytest

from launcher.cli.eval import evaluation_config
from launcher.cli.resume import resumed_config
from launcher.errors import UserError
from launcher.launch.changes import learning_changes
from launcher.launch.resuming import open_run
from tests.support.configs import small_config


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/run", tmp_path / "run")


def test_eval_keeps_the_row_length_when_the_group_is_picked_again(run):
    overrides = ["dataset=files", "dataset.path=other.txt"]
    assert evaluation_config(run, overrides, "raw").dataset.seq_length == 16
    assert (
        evaluation_config(run, [*overrides, "dataset.seq_length=8"], "raw").dataset.seq_length == 8
    )


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        ([], 5),
        (["dataset.path=other.txt"], None),
        (["dataset.val_path=other.txt"], None),
        (["dataset=files", "dataset.path=other.txt"], None),
        (["dataset.path=other.txt", "dataset.max_rows=7"], 7),
    ],
)
def test_a_runs_limit_of_rows_does_not_cut_another_file(train, tmp_path, overrides, limit):
    (text := tmp_path / "own.txt").write_text("Some words in a line.\n" * 20)
    keys = ("dataset.name=files", f"dataset.path={text}", "dataset.max_rows=5", "train.steps=1")
    train(small_config(run := tmp_path / "run", *keys))
    assert evaluation_config(run, overrides, "raw").dataset.max_rows == limit


def test_an_implied_key_follows_its_cause_on_resume(run):
    assert resumed_config(run, ["model.dropout=0.1"]).model.attention_dropout == 0.1


def test_other_first_weights_are_refused_on_resume(run):
    config = resumed_config(run, [f"checkpoint.init_from={run}"])
    with pytest.raises(UserError, match=r"checkpoint\.init_from: null -> "), open_run(config):
        pass


@pytest.mark.parametrize(
    ("start", "changed"),
    [
        ({"init_from": "/base"}, []),
        ({"init_from": "/base/checkpoints/step_3"}, []),
        ({"init_from": None}, []),
        ({"init_from": "/base/checkpoints/step_4"}, ["checkpoint.init_from"]),
        ({"init_from": "/base", "init_weights": "ema"}, ["checkpoint.init_weights"]),
    ],
)
def test_the_same_start_may_be_named_by_its_run_or_its_step(start, changed):
    saved = {"init_from": "/base/checkpoints/step_3", "init_weights": "raw"}
    assert list(learning_changes({"checkpoint": saved}, {"checkpoint": saved | start})) == changed
