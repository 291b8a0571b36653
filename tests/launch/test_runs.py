"""Training, resuming and evaluating from the command line."""

import json
import math
import shutil
import sys

import pytest
import yaml

from launcher import Config
from launcher.checkpoint.run_folder import load_config
from tests.launch.commands import (
    SMALL,
    WITH_FAULTS,
    contents,
    launch,
    metrics,
    started,
    summary,
)

DATA = "my data/lang=中文.txt"
RUN = (
    *SMALL,
    *("optimizer=fused_ema_adamw", "schedule=const", "schedule.warmup_mode=none"),
    *("dataset=files", f"dataset.path={DATA}", "dataset.split=80,20,0"),
)


def write_text(path, word):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{word} {n} is followed by {word} {n + 1}.\n" for n in range(200)))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A working directory with a finished run of 6 steps, and an apex that cannot be imported."""
    folder = tmp_path_factory.mktemp("project")
    write_text(folder / DATA, "line")
    (folder / "apex.py").write_text("raise RuntimeError('built for another torch')")
    ended = launch(folder, *RUN, "train.steps=6")
    (folder / "output.txt").write_text(ended.output)
    return folder


@pytest.fixture
def run_dir(project, tmp_path):
    [original] = (project / "runs").iterdir()
    return shutil.copytree(original, tmp_path / "moved")


def test_trains_past_a_broken_apex_into_a_complete_folder(project, run_dir):
    assert metrics(run_dir, "step") == [1, 2, 3, 4, 5, 6]
    assert summary(run_dir)["status"] == "finished"
    assert (run_dir / "checkpoints/step_6").is_dir() and (run_dir / "train.log").stat().st_size
    saved = yaml.safe_load((run_dir / "config.yaml").read_text())
    assert saved["dataset"]["path"] == str(project / DATA)
    assert Config(**saved).model_dump(mode="json") == saved
    assert "Traceback" not in (project / "output.txt").read_text()


def test_a_finished_run_says_so_and_is_left_alone(project, run_dir):
    before = contents(run_dir)
    for arguments in ([*RUN, "train.steps=6", f"run_dir={run_dir}"], ["resume", run_dir]):
        assert "already finished, at step 6" in launch(project, *arguments).stderr
    assert contents(run_dir) == before


@pytest.mark.slow
def test_a_resume_with_other_data_in_the_same_file_changes_nothing(project, run_dir):
    before = contents(run_dir)
    write_text(project / DATA, "word")
    try:
        ended = launch(project, "resume", run_dir, "train.steps=9", status=2)
    finally:
        write_text(project / DATA, "line")
    assert "has changed" in ended.stderr and "Traceback" not in ended.output
    assert contents(run_dir) == before


@pytest.mark.engine
@pytest.mark.slow
def test_more_steps_from_elsewhere_on_another_layout_go_on_as_one_run(project, run_dir, tmp_path):
    ended = launch(tmp_path, "resume", "moved", "train.steps=10", "parallel.tensor=2")
    assert "now has 10 steps, not 6" in ended.stderr and "learning rate stays" in ended.stderr
    assert load_config(run_dir).parallel.nproc == 2
    launch(project, *RUN, "train.steps=10", f"run_dir={tmp_path / 'unbroken'}")
    assert metrics(run_dir) == pytest.approx(metrics(tmp_path / "unbroken"), abs=1e-4)


@pytest.mark.slow
def test_eval_repeats_the_runs_own_losses_and_takes_other_data(project, run_dir, tmp_path):
    before = contents(run_dir, but=())
    result = json.loads(launch(tmp_path, "eval", run_dir, "--weights", "ema", "--json").stdout)
    assert result["val_loss"] == pytest.approx(summary(run_dir)["val_loss_ema"], abs=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["val_loss"]))

    (tmp_path / "other.txt").write_text("QZXJ#%&@QZXJ#%&@QZXJ#%&@QZXJ#%&@QZXJ#%&@QZXJ#%&@\n" * 3)
    printed = launch(tmp_path, "eval", run_dir, "dataset.path=other.txt").stdout
    other = dict(line.split() for line in printed.splitlines())
    assert float(other["val_loss"]) > summary(run_dir)["val_loss"] + 0.3
    assert contents(run_dir, but=()) == before


@pytest.mark.parametrize(
    "layout", [("train.device=npu",), ("train.device=cuda", "parallel.nproc=2")]
)
@pytest.mark.slow
def test_an_absent_device_is_one_short_error_and_leaves_no_folder(tmp_path, layout):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
    ended = launch(tmp_path, *layout, "run_dir=run", status=2, variables=hidden)
    [line] = ended.output.splitlines()
    assert line.startswith("Error: train.device: no ")
    assert not (tmp_path / "run").exists()


@pytest.mark.engine
@pytest.mark.slow
def test_one_rank_raising_stops_all_and_is_shown_once(tmp_path, two_rank_job):
    ended = launch(tmp_path, *two_rank_job, "run_dir=run", "env.FAIL_ON_RANK=1", status=1)
    assert "rank 1 failed" in ended.stderr
    assert ended.output.count("ZeroDivisionError: the user's loss broke") == 1
    assert ended.output.count("Traceback") == 1
    assert "ZeroDivisionError" in (tmp_path / "run/train.log").read_text()
    # The healthy rank did not take its end for a request to save.
    assert not list((tmp_path / "run").glob("checkpoints/step_*"))


@pytest.mark.slow
def test_torchrun_with_the_time_in_the_name_makes_one_folder(tmp_path, two_ranks_alone):
    torchrun = (
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "launcher"),
    )
    arguments = (*SMALL, WITH_FAULTS, "train.steps=8", "run_dir=out/${now:%H%M%S_%f}")
    launch(tmp_path, *arguments, program=torchrun)
    [folder] = (tmp_path / "out").iterdir()
    assert load_config(folder).parallel.nproc == 2
    assert metrics(folder) == metrics(two_ranks_alone)


SCRIPT = """
import sys, launcher
from launcher.errors import TrainingError, UserError

small = dict(model={"num_layers": 2}, dataset={"seq_length": 16})
train = {"steps": 3, "eval_batches": 1, "device": "cpu", "loss": "beside_script:loss"}
result = launcher.run(launcher.Config(run_dir="run", train=train, **small))
print("result", result["status"], result["step"], result["run_dir"])
try:
    launcher.run(launcher.Config(run_dir="run", train={**train, "seed": 1}, **small))
except UserError as error:
    print("refused", "train.seed: 1234 -> 1" in str(error))
try:
    launcher.run(launcher.Config(train=train, env={"FAIL_ON_RANK": 0}, **small))
except TrainingError as error:
    print("failed", "ZeroDivisionError" in str(error))
print("torch", "torch" in sys.modules)
"""


@pytest.mark.slow
def test_run_from_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/script.py").write_text(SCRIPT)
    (tmp_path / "code/beside_script.py").write_text("from tests.launch.faults import loss")
    lines = launch(tmp_path, "code/script.py", program=[sys.executable]).stdout.splitlines()
    assert lines.count(f"result finished 3 {tmp_path / 'run'}") == 1
    assert {"refused True", "failed True", "torch False"} <= set(lines)


@pytest.mark.slow
def test_two_runs_started_together_share_a_cache_and_find_ports(
    tmp_path, two_rank_job, two_ranks_alone
):
    arguments = (*two_rank_job, "dataset.cache_dir=cache")
    with started(tmp_path, *arguments) as first, started(tmp_path, *arguments) as second:
        for ended in (first.ended(), second.ended()):
            assert ended.status == 0, ended.output
    assert [metrics(run) for run in (tmp_path / "runs").iterdir()] == [metrics(two_ranks_alone)] * 2


@pytest.mark.slow
def test_a_fine_tune_shows_the_validation_loss_before_and_after(project, run_dir, tmp_path):
    start = (f"checkpoint.init_from={run_dir}", "train.steps=2", f"run_dir={tmp_path}/tuned")
    said, result = launch(project, *RUN, *start).stderr, summary(tmp_path / "tuned")
    assert f"0/2  val_loss {result['initial_val_loss']:.4f}" in said
    assert f"2/2  val_loss {result['val_loss']:.4f}" in said
