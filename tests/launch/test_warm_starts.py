"""A sweep's jobs are forked from a warm process, and may run side by side."""

import json
import os
import subprocess
import sys

import pytest
from hydra.core.hydra_config import HydraConfig
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli.hydra.request import Request
from launcher.cli.hydra.sweep.validating import validated_sweep
from launcher.errors import UserError
from launcher.sweep import slots
from tests.launch.commands import SMALL, launch, metrics, summary
from tests.launch.test_sweeps import table
from tests.support.stand_in import stand_in_variables

WITNESS = "train.callbacks=[tests.launch.witness:Witness]"
RUN = (*SMALL, "train.steps=4", WITNESS)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere jobs start cold")


def seen(run_dir):
    return json.loads((run_dir / "seen.json").read_text())


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.both_releases
def test_a_forked_job_is_the_run_alone_whatever_the_job_before_it_did(tmp_path):
    run = (*RUN, "model.moe.num_experts=2", "model.hidden_size=256", "env.OMP_NUM_THREADS=2")
    run += ("env.CRASHING_SEED=0",)
    launch(tmp_path, *run, "train.seed=2", "run_dir=alone")
    launch(tmp_path, "-m", *run, "train.seed=0,1,2", "run_dir=sweep")
    alone, jobs = seen(tmp_path / "alone"), [seen(tmp_path / f"sweep/{n}") for n in range(3)]
    assert summary(tmp_path / "sweep/0")["restarts"], "it killed its fork server"
    assert len({job["server"] for job in jobs}) == 1 and len({job["pid"] for job in jobs}) == 3
    assert not alone["is_forked"] and alone["threads"] == 2
    for job in jobs:
        assert job["is_forked"] and not job["has_leak"] and "LEAK" not in job["variables"]
        assert (job["threads"], job["patches"]) == (alone["threads"], alone["patches"])
    for key in ("loss", "grad_norm"):
        steps = [metrics_of(tmp_path / name, key) for name in ("alone", "sweep/2")]
        assert steps[0] == steps[1] and len(steps[0]) == 4


def metrics_of(run_dir, key):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


@pytest.mark.slow
def test_a_job_gets_its_own_variables_and_starts_cold_where_a_fork_is_unsafe(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, threading, time\n"
        "if os.environ.get('ON_IMPORT') == 'thread':\n"
        "    threading.Thread(target=time.sleep, args=(300,), daemon=True).start()\n"
    )
    launch(tmp_path, "-m", *RUN, "env.ON_IMPORT=thread,variable", "run_dir=sweep")
    jobs = [seen(tmp_path / f"sweep/{n}") for n in range(2)]
    assert [job["variables"]["ON_IMPORT"] for job in jobs] == ["thread", "variable"]
    assert not any(job["is_forked"] for job in jobs)
    assert metrics(tmp_path / "sweep/0") == metrics(tmp_path / "sweep/1")


@pytest.mark.slow
@pytest.mark.skipif(len(slots.physical_cores()) < 2, reason="it needs two cores")
def test_halving_side_by_side_gives_each_job_its_cores_and_its_lines(tmp_path):
    (tmp_path / "meeting").mkdir()
    sweep = ("optimizer.lr_scale=0.01,0.1,1", "sweep.halving=3", "sweep.parallel=2", "run_dir=s")
    variables = {"OMP_NUM_THREADS": None, "MEETING": str(tmp_path / "meeting")}
    ended = launch(tmp_path, *RUN, *sweep, variables=variables)
    assert [row["status"] for row in table(tmp_path / "s")] == ["finished", "pruned", "pruned"]
    first, second = seen(tmp_path / "s/0"), seen(tmp_path / "s/1")
    assert set(first["cpus"]).isdisjoint(second["cpus"])
    assert first["threads"] == second["threads"] == max(1, slots.usable_cores() // 2)
    assert "MKL_NUM_THREADS" not in first["variables"].keys() - os.environ.keys()
    assert set(ended.stdout.splitlines()) >= {f"[job {n}] a line in two parts" for n in range(3)}
    assert "[job 2] Finished." in ended.stderr


@pytest.mark.slow
@pytest.mark.engine
def test_a_search_side_by_side_divides_the_visible_npus(tmp_path):
    (tmp_path / "meeting").mkdir()
    variables = stand_in_variables(devices=8) | {"ASCEND_RT_VISIBLE_DEVICES": "2,3,6,7"}
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.1,0.2)")
    run = (*RUN, "train.device=npu", "env.MEETING=meeting", "sweep.parallel=2", "run_dir=s")
    launch(tmp_path, *run, *search, variables=variables)
    jobs = [seen(tmp_path / f"s/{n}") for n in range(2)]
    assert {job["variables"]["ASCEND_RT_VISIBLE_DEVICES"] for job in jobs} == {"2,3", "6,7"}
    assert all("cuda_calls_to_npu" in job["patches"] for job in jobs)


@pytest.fixture
def divided(monkeypatch):
    """The slots of a sweep of four jobs, on a machine where torch counts three GPUs."""
    counted = subprocess.CompletedProcess([], 0, "3\n", "")
    monkeypatch.setattr(slots.subprocess, "run", lambda *command, **options: counted)
    monkeypatch.setattr(slots, "physical_cores", lambda: [[0, 1]])
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b,GPU-c")
    grid = ["-m", "train.device=cuda", "train.seed=range(4)"]
    return lambda arguments: validated_sweep(Request([*grid, *arguments.split()])).slots


def test_joblib_spreads_its_jobs_over_the_gpus_and_may_share_them(divided):
    found = divided("hydra/launcher=joblib hydra.launcher.n_jobs=8")
    names = [slot.devices["CUDA_VISIBLE_DEVICES"] for slot in found]
    assert names == ["GPU-a", "GPU-b", "GPU-c", "GPU-a"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("sweep.parallel=2 parallel.nproc=2", "need 4 CUDA devices, and 3 can be seen"),
        ("sweep.parallel=3 train.device=cpu", "need a core each, and there are 2"),
        ("sweep.parallel=2 env.CUDA_VISIBLE_DEVICES=0", "set CUDA_VISIBLE_DEVICES themselves"),
        ("sweep.parallel=2 hydra/launcher=slurm", "has its own setting"),
        ("sweep.parallel=2 hydra/sweeper=optuna hydra.sweeper.n_jobs=1", "proposes fewer"),
    ],
)
def test_what_cannot_fit_or_take_effect_is_refused(divided, arguments, problem):
    with pytest.raises(UserError, match=f"sweep.parallel: .*{problem}"):
        divided(arguments)


@given(st.integers(1, 16), st.integers(1, 16), st.integers(1, 16))
def test_shares_are_equal_and_overlap_only_if_they_must(items, count, least):
    least = min(least, items)
    shares = slots._shares(range(items), count, least)
    [size] = set(map(len, shares))
    assert len(shares) == count and size >= least
    is_apart = len({item for share in shares for item in share}) == count * size
    assert is_apart == (count * least <= items)
