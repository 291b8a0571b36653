"""Runs, sweeps and prepared data that release 0.1 stored go on as they would have under it."""

import csv
import json

import pytest

from launcher.__main__ import main
from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.cli.resume import resumed_config
from launcher.launch.resuming import open_run
from launcher.sweep.folder import SweepFolder
from tests.compatibility.release import (
    exported_logits,
    recorded,
    same_losses,
    with_new_checksum,
    words,
)
from tests.launch.commands import contents, launch, metrics, summary

STOPPED_RUNS, PREPARED = recorded("stopped_runs"), recorded("prepared")
QUICK_TIER = ("lora_on_seed",)


@pytest.mark.engine
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_TIER else pytest.mark.slow) for n in STOPPED_RUNS],
)
@pytest.mark.both_releases
def test_a_stopped_run_resumes_to_the_unbroken_losses_and_exports(released, tmp_path, name):
    run_dir = released / name
    speeds = metrics(run_dir, "tokens_per_s")
    launch(tmp_path, "resume", run_dir)
    assert summary(run_dir)["status"] == "finished"
    assert metrics(run_dir) == same_losses(STOPPED_RUNS[name]["losses"])
    # Starting again would give the same losses, but not the same speeds.
    assert metrics(run_dir, "tokens_per_s")[:2] == speeds

    assert main(["export", str(run_dir), str(tmp_path / "model")]) == 0
    before_resuming = pytest.approx(STOPPED_RUNS[name]["logits"], abs=1e-5)
    assert exported_logits(tmp_path / "model") != before_resuming


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_a_stored_checkpoint_exports_the_same_model(released, tmp_path, name):
    assert main(["export", str(released / name), str(tmp_path / "model")]) == 0
    expected = STOPPED_RUNS[name]["logits"]
    assert exported_logits(tmp_path / "model") == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "init_from", "lora_on_huggingface"])
def test_the_command_that_started_a_run_resumes_it(released, tmp_path, name):
    run_dir, run = released / name, STOPPED_RUNS[name]
    speeds = metrics(run_dir, "tokens_per_s")
    launch(tmp_path, *words(run["overrides"], released), f"run_dir={run_dir}")
    assert metrics(run_dir) == same_losses(run["losses"])
    assert metrics(run_dir, "tokens_per_s")[:2] == speeds


@pytest.mark.slow
def test_a_half_done_sweep_skips_resumes_and_adds_jobs(released):
    sweep, expected = released / "sweep", recorded("sweep")
    finished, speeds = contents(sweep / "0"), metrics(sweep / "1", "tokens_per_s")
    overrides = words(expected["overrides"], released)
    launch(released, "-m", *overrides, "optimizer=adamw,lars,sgd", "run_dir=sweep")
    assert contents(sweep / "0") == finished
    assert metrics(sweep / "1", "tokens_per_s")[:2] == speeds
    for job, optimizer in enumerate(["sgd", "lars", "adamw"]):
        assert metrics(sweep / str(job)) == same_losses(expected["losses"][optimizer])
    with (sweep / "sweep.csv").open(newline="") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 3


@pytest.mark.engine
@pytest.mark.parametrize("name", PREPARED)
def test_prepared_data_trains_to_the_same_losses(train, released, tmp_path, name):
    overrides = words(PREPARED[name]["overrides"], released)
    train(compose_config([*overrides, f"run_dir={tmp_path / 'run'}"]))
    assert metrics(tmp_path / "run") == same_losses(PREPARED[name]["losses"])


def test_a_run_whose_family_was_only_a_label_goes_on(train, released, tmp_path):
    run_dir = released / "dense"
    config, (manifest,) = run_dir / "config.yaml", run_dir.rglob("manifest.json")
    config.write_text(config.read_text().replace("family: null", "family: my-gpt"))
    document = json.loads(manifest.read_text())
    document["config"]["model"]["family"] = "my-gpt"
    manifest.write_text(with_new_checksum(json.dumps(document)))

    assert compose_config([f"checkpoint.init_from={run_dir}"]).model.family is None
    assert evaluation_config(run_dir, [], "raw").model.family is None
    with open_run(resumed_config(run_dir, [])) as run:
        train(run.config)
    assert metrics(run_dir) == same_losses(STOPPED_RUNS["dense"]["losses"])


def test_a_job_that_is_added_to_a_sweep_keeps_the_sweeps_defaults(released, monkeypatch):
    monkeypatch.chdir(released)
    sweep = SweepFolder(released / "sweep", ("optimizer",))
    overrides = [*words(recorded("sweep")["overrides"], released), "optimizer=rmsprop"]
    config = compose_config(overrides)
    assert config.schedule.ends_above_zero
    (number,) = sweep.claim([(overrides, config)])
    own = config.model_copy(update={"run_dir": str(sweep.folder_of(number))})
    with open_run(own) as run:
        assert not run.config.schedule.ends_above_zero
    assert sweep.claim([(overrides, config)]) == [number]
