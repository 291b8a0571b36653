"""What reaches sbatch and srun, and what their releases tell a task."""

import os
import subprocess

import pytest
import torch

from launcher.__main__ import main
from launcher.devices import hardware
from launcher.errors import UserError
from tests.support import manual

# As 22.05 does, it reads only its own flag and its own variable.
SRUN = """#!/bin/sh
cores=${SRUN_CPUS_PER_TASK:-1}
for word; do case $word in --cpus-per-task=*) cores=${word#*=};; esac; done
echo "$cores"
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    pytest.importorskip("submitit")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["plan", "--sbatch", *arguments]), *capsys.readouterr())


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("run_dir=a\necho b", "run_dir"),
        ("run_dir=a\\b", "run_dir"),
        ("run_dir=top%j", "run_dir"),
        ("hydra.launcher.partition='a\necho b'", "hydra.launcher.partition"),
        ("hydra.launcher.comment='a\rb'", "hydra.launcher.comment"),
        ("hydra.job.name='a\necho b'", "hydra.launcher.name"),
        ("hydra.launcher.submitit_folder='a\necho b'", "hydra.launcher.submitit_folder"),
        (
            "+hydra.launcher.additional_parameters.mail_user='a\necho b'",
            "hydra.launcher.additional_parameters",
        ),
    ],
)
@pytest.mark.slow_after(2)
def test_what_an_sbatch_line_cannot_hold_is_refused(plan, override, key):
    status, script, said = plan(override)
    assert (status, script) == (2, "") and f"{key}: an #SBATCH line cannot hold" in said


def test_a_working_folder_with_a_line_break_is_refused(plan, tmp_path, monkeypatch):
    (tmp_path / "a\nb").mkdir()
    monkeypatch.chdir(tmp_path / "a\nb")
    assert plan()[:2] == (2, "")


def test_other_odd_folders_pass(plan):
    assert plan("run_dir=top 10% of #1")[0] == 0


def cores_of_a_task(script, folder):
    (folder / "srun").write_text(SRUN)
    (folder / "srun").chmod(0o755)
    variables = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
    # sbatch exports this, and not the variable that srun reads.
    variables["SLURM_CPUS_PER_TASK"] = script.partition("#SBATCH --cpus-per-task=")[2].split()[0]
    return subprocess.check_output(["bash", "-c", script], env=variables, text=True).split()


def test_the_cores_that_a_job_asks_for_reach_its_task(plan, tmp_path):
    script = plan("hydra.launcher.cpus_per_task=12", "hydra.launcher.setup=[echo mine]")[1]
    assert cores_of_a_task(script, tmp_path) == ["mine", "12"]


def test_the_manuals_batch_script_gives_its_tasks_their_cores(tmp_path):
    assert cores_of_a_task(manual.example("clusters.md", "#!/bin/bash"), tmp_path) == ["8"]


@pytest.mark.parametrize(
    ("variables", "has_own"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu:8,gres/gpu:1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:h100=1"}, True),
        ({"SLURM_GPU_BIND": "single:1"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:single:1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=8"}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "TORCHELASTIC_RUN_ID": "none"}, False),
    ],
)
def test_a_task_that_sees_one_gpu_takes_it_only_if_it_is_its_own(monkeypatch, variables, has_own):
    monkeypatch.setattr(hardware, "look_for", lambda kind: hardware.Found(1))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if has_own:
        assert hardware.find_device("cuda", 3, 8) == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match="8 ranks, but this node has 1 CUDA"):
            hardware.find_device("cuda", 3, 8)
