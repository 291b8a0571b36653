import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from launcher import Config, Training
from launcher.errors import UserError
from launcher.train.callbacks.trackers import chosen_trackers
from launcher.train.monitor.record import Monitor

# SwanLab needs an older protobuf than the other tests run on, so the Makefile puts both here.
TRACKERS = Path(sys.prefix, "trackers")


def run(folder, first_step, last_step, **logging_keys):
    """One start of a run of 10 steps, as the loop drives its record and a tracker."""
    config = Config(logging=logging_keys, env={"HF_TOKEN": "hunter2"})
    (tracker,) = chosen_trackers(config.logging)
    steps = {"first_step": first_step, "total_steps": 10}
    with closing(Monitor(config, folder, facts={}, **steps)) as monitor:
        training = Training(config, folder, 10, first_step, monitor.furthest_step)
        tracker.on_start(training)
        for training.step in range(first_step + 1, last_step + 1):
            training._line = {"step": training.step, "loss": 1 / training.step}
            training._line |= {"tokens_per_s": 1.0, "val_loss//data/../a+b.txt": 2.0}
            monitor.record(training._line)
            tracker.on_record(training)
        tracker.state_dict()
        training.is_finished = last_step == 10
        tracker.on_end(training)
        tracker.close()


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(tmp_path, 0, 7, tensorboard=True)
    run(tmp_path, 4, 10, tensorboard=True)
    losses = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in losses] == list(range(1, 11))
    assert [event.value for event in losses] == pytest.approx([1 / n for n in range(1, 11)])


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format: blocks of 32 KiB, and before each piece a checksum, length and kind.
    raw, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if -at % 32768 < 7:
            at += -at % 32768
        size, kind = int.from_bytes(raw[at + 4 : at + 6], "little"), raw[at + 6]
        pieces += raw[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_offline_gets_one_run_with_each_step_once(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    folder, records = tmp_path / "run", []
    try:
        for attempt, (first_step, last_step) in enumerate([(0, 7), (4, 5), (4, 10)]):
            run(folder, first_step, last_step, wandb=True)
            (file,) = folder.glob("wandb/offline-run-*/*.wandb")
            records += wandb_records(file)
            file.parent.rename(tmp_path / f"attempt-{attempt}")
    finally:
        wandb.teardown()
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
        if record.HasField("history")
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == [(n, 1 / n) for n in range(1, 11)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len({entry.run_id for entry in runs}) == 1
    assert "adamw" in str(runs[0].config) and "hunter2" not in str(records)


@pytest.mark.parametrize("package", ["tensorboard", "wandb", "mlflow", "swanlab"])
def test_a_missing_tracker_says_what_to_install(tmp_path, monkeypatch, package):
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=rf"logging.{package}: .*pip install {package}"):
        run(tmp_path, 0, 1, **{package: True})


def with_trackers(folder, code):
    """What `code` prints, as JSON. It reaches no server, and writes only under `folder`."""
    if not TRACKERS.is_dir():
        pytest.skip("make test-slow installs MLflow and SwanLab")
    variables = {
        "PYTHONPATH": f"{TRACKERS}{os.pathsep}{Path(__file__).parents[2]}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "SWANLAB_MODE": "offline",
        "HOME": str(folder),
    }
    start = "import json, pathlib\nfrom tests.train.test_trackers import run\n"
    start += "for steps in [(0, 7), (4, 5), (4, 10)]:\n"
    done = subprocess.run(
        [sys.executable, "-c", start + code, "env.HF_TOKEN=hunter2"],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


READ_MLFLOW = """\
    run(pathlib.Path("run"), *steps, mlflow=True)
import mlflow
(found,) = mlflow.search_runs(experiment_names=["megatron-launcher"], output_format="list")
history = mlflow.MlflowClient().get_metric_history(found.info.run_id, "loss")
losses = sorted((each.step, each.value) for each in history)
print(json.dumps([losses, found.info.status, found.data.params, found.data.metrics]))
"""


@pytest.mark.slow
def test_mlflow_gets_one_run_with_each_step_once(tmp_path):
    losses, status, settings, latest = with_trackers(tmp_path, READ_MLFLOW)
    assert losses == [[step, 1 / step] for step in range(1, 11)]
    assert (status, settings["optimizer.name"]) == ("FINISHED", "adamw")
    assert latest["val_loss/data/a_b.txt"] == 2.0
    assert b"hunter2" not in (tmp_path / "mlflow.db").read_bytes()


READ_SWANLAB = """\
    run(pathlib.Path("run"), *steps, swanlab=True)
    (file,) = pathlib.Path("run/swanlog").glob("run-*/*.swanlab")
    file.parent.rename(f"attempt-{steps[1]}")
from swanlab.proto.swanlab.record.v1.record_pb2 import Record
from swanlab.sdk.internal.core_python.store import DataStoreReader
records = []
for file in pathlib.Path().glob("attempt-*/*.swanlab"):
    (reader := DataStoreReader()).open(file)
    records += map(Record.FromString, reader)
scalars = [each.scalar for each in records if each.scalar.key == "loss"]
ids = [each.start.id for each in records if each.HasField("start")]
print(json.dumps([sorted((each.step, each.value.number) for each in scalars), ids]))
"""


@pytest.mark.slow
def test_swanlab_offline_gets_one_run_with_each_step_once(tmp_path):
    losses, ids = with_trackers(tmp_path, READ_SWANLAB)
    assert losses == [[step, 1 / step] for step in range(1, 11)]
    assert len(ids) == 3 and len(set(ids)) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"adamw" in stored and b"hunter2" not in stored
