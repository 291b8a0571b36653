"""What is done and asked for before a job is submitted, to an sbatch that only keeps the script."""

import logging
import os
import re
import shlex
import shutil

import pytest

from launcher.__main__ import main
from launcher.cli.compose import compose_config
from launcher.planning.plan import make_plan
from tests.launch.commands import SMALL, launch

pytest.importorskip("submitit")

GIB = 1 << 30
LLAMA = ("model=llama3_8b", "parallel.nproc=8", "parallel.distributed_optimizer=true")
TEXT = (*SMALL, "dataset=files", "dataset.path=text.txt", "dataset.cache_dir=cache")
SUBMIT = ("hydra/launcher=slurm_cpu", "run_dir=sweep")
SBATCH = '#!/bin/sh\ncp "$1" submitted.sh\nls cache > cached 2>&1\necho "queue closed" >&2\nexit 1'


@pytest.fixture
def submit(tmp_path):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(SBATCH)
        (tmp_path / name).chmod(0o755)

    def submit(*arguments, status=1, **variables):
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.defpath}"
        return launch(tmp_path, *arguments, status=status, variables=variables).stderr

    return submit


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def script(*arguments):
        assert main(["plan", "--sbatch", *arguments]) == 0
        return capsys.readouterr().out

    return script


def flags(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=(.*)$", script, re.MULTILINE))


def memory(script):
    return int(flags(script)["mem"].removesuffix("GB")) * GIB


@pytest.mark.slow
@pytest.mark.parametrize("jobs", ["optimizer=sgd", "optimizer=sgd,adamw"])
def test_plan_prints_the_script_that_is_submitted(tmp_path, submit, script, jobs):
    arguments = (*LLAMA, jobs, "run_dir=my sweep", "hydra/launcher=slurm", "hydra.launcher.qos=low")
    arguments += ("hydra.launcher.setup=[module load cuda]",)
    printed = script(*arguments)
    assert not (tmp_path / "my sweep").exists()
    assert "queue closed" in submit(*arguments)
    assert printed == (tmp_path / "submitted.sh").read_text()


def test_memory_and_cores_follow_the_run(script):
    plain, in_background = script(*LLAMA), script(*LLAMA, "checkpoint.async_save=true")
    # AdamW's checkpoint has 12 bytes for each parameter, and a plain save holds little of it.
    checkpoint = 12 * 8_030_261_248
    assert 8 * 2 * GIB < memory(plain) < memory(in_background) < 2 * checkpoint
    assert memory(in_background) > checkpoint + 8 * GIB
    assert flags(plain)["cpus-per-task"] == "32" and flags(plain)["gpus-per-node"] == "8"
    assert flags(script(*LLAMA, "dataset.workers=2"))["cpus-per-task"] == "48"
    assert flags(script(*LLAMA, "hydra.launcher.tasks_per_node=8"))["cpus-per-task"] == "4"


def test_on_cpu_the_whole_plan_is_host_memory(script):
    run = ("model=llama3_1b", "parallel.nproc=2")
    needed = 2 * make_plan(compose_config(list(run)), "cpu").memory.total
    assert needed < memory(script(*run, "hydra/launcher=slurm_cpu")) < 1.6 * needed
    assert memory(script(*run, "hydra/launcher=slurm_cpu", "hydra.launcher.gres=npu:2")) < needed


@pytest.mark.parametrize(
    ("setting", "flag", "value"),
    [
        ("hydra.launcher.mem_gb=7", "mem", "7GB"),
        ("hydra.launcher.mem_gb=null", "mem", None),
        ("hydra.launcher.mem_per_cpu=4G", "mem", None),
        ("+hydra.launcher.additional_parameters.mem=0", "mem", "0"),
        ("+hydra.launcher.additional_parameters.mem-per-gpu=9G", "mem", None),
        ("hydra.launcher.cpus_per_task=3", "cpus-per-task", "3"),
        ("+hydra.launcher.additional_parameters.cpus-per-gpu=3", "cpus-per-task", None),
    ],
)
@pytest.mark.slow_after(2)
def test_what_the_user_asks_for_wins(script, setting, flag, value):
    assert flags(script(setting)).get(flag) == value


@pytest.mark.parametrize("other", ["--json", "hydra/launcher=submitit_local", "train.stepz=1"])
def test_sbatch_refuses_what_it_cannot_show(capsys, other):
    assert main(["plan", "--sbatch", other]) == 2
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_the_cache_is_built_before_submission_and_bad_data_is_never_queued(tmp_path, submit):
    (tmp_path / "text.txt").write_text("")
    assert "no text" in submit(*TEXT, *SUBMIT, status=2)
    assert not (tmp_path / "submitted.sh").exists() and not (tmp_path / "sweep").exists()
    (tmp_path / "text.txt").write_text("Some words to learn.\n" * 200)
    submit(*TEXT, *SUBMIT)
    assert re.search(r"^text-\w+$", (tmp_path / "cached").read_text(), re.MULTILINE)

    # A finished job's data is not read again.
    (tmp_path / "sweep/0/summary.json").write_text('{"format_version": 1, "status": "finished"}')
    shutil.rmtree(tmp_path / "cache")
    submit(*TEXT, *SUBMIT, status=0)
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_what_the_submitting_machine_cannot_prepare_is_left_to_the_job(tmp_path, submit):
    said = submit(*TEXT, *SUBMIT)
    assert "text.txt is not on this machine" in said and "queue closed" in said
    (tmp_path / "text.txt").write_text("Some words to learn.\n" * 200)
    said = submit(*TEXT, *SUBMIT, "dataset.cache_dir=text.txt/cache")
    assert "cannot write" in said and "queue closed" in said
    assert "queue closed" in submit(*TEXT, *SUBMIT, "dataset.no_shared_storage=true")
    assert "queue closed" in submit(*TEXT, *SUBMIT, LAUNCHER_PREPARE_IN_JOB="1")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_a_run_without_gpus_asks_for_none(script, caplog, device):
    logging.getLogger("launcher").addHandler(caplog.handler)
    assert "gpus-per-node" not in flags(script(f"train.device={device}"))
    assert ("hydra.launcher.gres=npu" in caplog.text) == (device == "npu")


@pytest.mark.parametrize(
    ("device", "asked"),
    [
        ("cpu", "hydra/launcher=slurm"),
        ("cuda", "hydra/launcher=slurm_cpu"),
        ("npu", "hydra/launcher=slurm"),
        ("cpu", "hydra/launcher=slurm_cpu hydra.launcher.gres=gpu:2"),
        ("cuda", "hydra/launcher=slurm hydra.launcher.gres=npu:2"),
        ("npu", "hydra/launcher=slurm hydra.launcher.gres=npu:2"),
        ("npu", "hydra/launcher=slurm_cpu +hydra.launcher.additional_parameters.gpus-per-task=1"),
    ],
)
@pytest.mark.slow_after(2)
def test_the_advice_asks_for_the_runs_device_and_no_other(script, caplog, device, asked):
    logging.getLogger("launcher").addHandler(caplog.handler)
    typed = (f"train.device={device}", "parallel.nproc=2", *asked.split())
    script(*typed)
    advice = shlex.split(caplog.messages[-1].partition(". Add ")[2])
    caplog.clear()
    found = {k: v for k, v in flags(script(*typed, *advice)).items() if re.match("gpus|gres", k)}
    assert found == {"cpu": {}, "cuda": {"gpus-per-node": "2"}, "npu": {"gres": "npu:2"}}[device]
    assert not caplog.messages
