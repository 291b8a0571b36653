"""A run's sources across resumes, and their tokens in `plan`, the summary and the report."""

import json
from dataclasses import replace

import pytest

from launcher.cli import plan
from launcher.data.batches.course import Course
from launcher.data.batches.loader import open_data
from launcher.data.batches.positions import Bookmark
from launcher.data.request import DataRequest
from launcher.store.manifest import Manifest, read_manifest, write_manifest
from launcher.train.start.data_position import saved_position
from tests.support.configs import losses, metrics, small_config

pytestmark = pytest.mark.engine


def settings_for(tmp_path, names="ab"):
    """Each file has 40 documents of 16 tokens."""
    for name in names:
        (tmp_path / name).with_suffix(".txt").write_text(
            "".join(f"{name * 12}{number:03}\n" for number in range(40))
        )
    paths = ",".join(f"{tmp_path / name}.txt" for name in names)
    return [
        f"dataset.path=[{paths}]",
        "dataset.split=[1,0,0]",
        f"dataset.cache_dir={tmp_path}/cache",
    ]


def config_for(tmp_path, run, *settings, names="ab"):
    base = "dataset.name=files dataset.seq_length=16 train.global_batch_size=4 model.num_layers=1"
    return small_config(tmp_path / run, *base.split(), *settings_for(tmp_path, names), *settings)


def forget_position(checkpoint):
    """As a release without positions saved it."""
    manifest = read_manifest(checkpoint)
    progress = {key: value for key, value in manifest.progress.items() if key != "data_position"}
    write_manifest(checkpoint, replace(manifest, progress=progress))


def test_a_stored_run_keeps_its_joint_shuffle_at_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Course.__init__, "__defaults__", (None, 10))
    config = config_for(tmp_path, "run")
    data = open_data(DataRequest.from_config(config))
    stored_order = list(map(data.order.locate, range(8, 40)))
    assert list(map(data.course.locate, range(8, 40))) != stored_order
    progress = {"samples": 8, "data_fingerprint": data.fingerprint}
    manifest = Manifest(2, 10, config.model_dump(mode="json"), progress, {}, {})
    data.go_on_from(Bookmark.from_json(saved_position(manifest, data)))
    assert list(map(data.course.locate, range(8, 40))) == stored_order


def test_a_schedule_is_planned_trained_and_reported(train, tmp_path, capsys):
    schedule = "dataset.weight_schedule=[[1,[3,1]],[6,[0,1]]]"
    length = "train.steps=null", "train.tokens=600"
    result = train(config_for(tmp_path, "run", schedule, *length))
    assert result["step"] == 10
    a, b = result["sources"]
    assert (a["name"], b["name"]) == ("a.txt", "b.txt")
    assert a["tokens"] + b["tokens"] == sum(line["tokens"] for line in metrics(tmp_path / "run"))
    assert [a["epochs"], b["epochs"]] == pytest.approx([15 / 40, 25 / 40], abs=0.002)
    assert "<td>b.txt</td>" in (tmp_path / "run/report.html").read_text()

    words = ["dataset=files", *settings_for(tmp_path), schedule, "dataset.seq_length=16"]
    plan.main(["--json", *words, "train.global_batch_size=4", "train.tokens=3200"])
    planned = json.loads(capsys.readouterr().out)
    assert [each["epochs"] for each in planned["sources"]] == pytest.approx(
        [0.375, 4.625], abs=0.01
    )
    assert [text for text in planned["warnings"] if "reads b.txt (4.6 epochs) more than 4" in text]


@pytest.mark.slow
def test_new_weights_on_two_ranks_equal_their_schedule_on_one(train, tmp_path):
    train(config_for(tmp_path, "whole", "dataset.weight_schedule=[[1,[3,1]],[6,[1,3]]]"))
    train(config_for(tmp_path, "run", "dataset.weights=[3,1]", "train.stop_after_steps=5"))
    train(config_for(tmp_path, "run", "dataset.weights=[1,3]", "parallel.nproc=2"))
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "whole"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["null", "[3,1]"])
def test_a_checkpoint_without_positions_has_them_worked_out(train, tmp_path, weights):
    change = "checkpoint.allow_changes=[dataset]", "dataset.seq_length=24", "dataset.weights=[1,2]"
    for run in ("new", "old"):
        train(config_for(tmp_path, run, f"dataset.weights={weights}", "train.stop_after_steps=5"))
    forget_position(tmp_path / "old/checkpoints/step_5")
    new, old = (train(config_for(tmp_path, run, *change, names="cb")) for run in ("new", "old"))
    assert losses(tmp_path / "old") == losses(tmp_path / "new")
    assert old["sources"] == new["sources"]
    assert [each["name"] for each in old["sources"]] == ["c.txt", "b.txt", "a.txt"]
