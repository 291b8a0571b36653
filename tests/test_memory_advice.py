"""The warning before a run that is too large, and the advice after memory has run out."""

import re
import shlex
from pathlib import Path

import psutil
import pytest
import torch

from launcher.cli.compose import compose_config
from launcher.cli.eval import evaluation_config
from launcher.launch.job import Failure
from launcher.out_of_memory import exhausted_memory
from launcher.planning.host_memory import usable_memory
from launcher.planning.memory_advice import (
    Capacity,
    advice_after_failure,
    host_advice,
    warning_before_start,
)
from launcher.planning.plan import make_plan
from tests.launch.commands import SMALL, launch, summary
from tests.support.stand_in import stand_in_variables

GIB = 1 << 30
LLAMA = ["model=llama3_8b", "parallel.nproc=8"]
H100 = Capacity("cuda", "bf16", 80 * GIB)


def advised(text):
    """The overrides that follow the last "add:"."""
    return shlex.split(text.rpartition("add:\n")[2].splitlines()[0])


@pytest.mark.parametrize(
    "run",
    [
        LLAMA,
        [*LLAMA, "parallel.pipeline=2", "parallel.virtual_pipeline=2", "dataset.seq_length=32768"],
        ["model=qwen3_30b_a3b", "parallel.nproc=8", "parallel.nnodes=4", "train.precision=fp16"],
    ],
)
def test_following_the_warning_ends_it(run):
    config = compose_config(run)
    better = compose_config([*run, *advised(warning_before_start(config, H100))])
    assert warning_before_start(better, H100) is None
    assert better.train.global_batch_size == config.train.global_batch_size
    assert better.parallel.world_size == config.parallel.world_size


def test_the_warning_says_when_no_layout_fits():
    warning = warning_before_start(compose_config(["model=llama3_70b", "parallel.nproc=4"]), H100)
    assert "80.0 GiB" in warning and "No layout of 4 rank(s) fits" in warning


def test_an_evaluation_is_warned_of_no_optimizer_state_or_activations():
    # 8.03e9 parameters, each with a bf16 weight, an fp32 gradient and an fp32 master weight.
    assert "74.8 GiB" in warning_before_start(compose_config(LLAMA), H100, trains=False)
    split = compose_config([*LLAMA, "parallel.tensor=2"])
    assert warning_before_start(split, H100, trains=False) is None


@pytest.mark.parametrize("capacity", [H100, Capacity("cpu", "bf16", 80 * GIB)], ids=["cuda", "cpu"])
def test_eval_takes_the_advised_keys_and_they_end_the_warning(capacity):
    warning = warning_before_start(compose_config(["model=llama3_8b"]), capacity, trains=False)
    keys = [f"{key}=2" for key in re.findall(r"parallel\.\w+", warning)]
    devices = re.findall(r"train\.device=\w+", warning)
    assert devices == ["train.device=cpu"] * (capacity.device != "cpu")
    # A stored run shows that `eval` takes them, and the large model that they help.
    run = Path(__file__).parent / "fixtures/release_0_1/stored/sweep/0"
    layout = evaluation_config(run, [*keys, *devices], "raw").parallel
    assert layout.pipeline == 2 and (layout.nproc == 1 or capacity.device != "cpu")
    split = compose_config(["model=llama3_8b", *keys])
    assert warning_before_start(split, capacity, trains=False) is None


def test_a_layout_that_failed_though_it_should_fit_is_not_advised_again():
    run = [*LLAMA, *advised(warning_before_start(compose_config(LLAMA), H100))]
    failed = compose_config(run)
    advice = advice_after_failure(failed, H100)
    assert "another process" in advice
    better = compose_config([*run, *advised(advice)])
    assert H100.plan(better).memory.total <= 0.8 * H100.plan(failed).memory.total


def test_an_accelerators_host_is_not_told_to_change_the_layout():
    advice = host_advice(compose_config([*LLAMA, "checkpoint.async_save=true"]), "cuda")
    assert "checkpoint.async_save=false" in advice and "parallel.tensor" not in advice


def raised_by(function):
    try:
        function()
    except Exception as error:
        return error


def wrapped(cause):
    error = RuntimeError("a kernel failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (raised_by(lambda: torch.empty(1 << 58, dtype=torch.uint8)), "host"),
        (raised_by(lambda: bytearray(1 << 58)), "host"),
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "device"),
        (RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; ..."), "device"),
        (RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be ..."), "device"),
        (RuntimeError("NCCL error in: ...\nLast error:\nCuda failure 2 'out of memory'"), "device"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "device"),
        (RuntimeError("CUDA driver error: out of memory"), "device"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "device"),
        (wrapped(torch.OutOfMemoryError()), "device"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (ValueError("a row says: NPU out of memory"), None),
    ],
)
def test_only_exhausted_memory_gets_advice_in_place_of_a_traceback(error, memory):
    assert exhausted_memory(error) == memory
    [message] = Failure.of(error, "3", lambda kind: f"advice for the {kind}").lines
    assert message.endswith(f"advice for the {memory}") == (memory is not None)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 4096, "job/step/memory.max": "max"}),
        ("0::/unseen", {"memory.max": 4096}),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 4096}),
    ],
)
def test_a_control_groups_limit_counts(tmp_path, membership, limits):
    assert usable_memory(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_memory(tmp_path) == 4096


def test_cpu_ranks_share_the_machine():
    assert Capacity.of_cpu(compose_config(LLAMA)).memory_bytes == usable_memory() // 8


@pytest.mark.slow
def test_a_run_that_ran_out_of_memory_finishes_with_the_advised_overrides(tmp_path):
    run = (*SMALL, "train.global_batch_size=16", "train.micro_batch_size=16", "train.steps=2")
    run += ("dataset.seq_length=128", "run_dir=run", "train.loss=tests.launch.faults:greedy_loss")
    failed = launch(tmp_path, *run, status=1).stderr
    assert "ran out of host memory" in failed and "Traceback" not in failed
    launch(tmp_path, *run, *advised(failed))
    assert summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_small_npu_the_warning_comes_true_and_its_advice_works(tmp_path, ranks):
    run = ["train.device=npu", "train.precision=fp32", "train.steps=1", "train.eval_batches=1"]
    run += ["dataset.seq_length=128", f"train.global_batch_size={32 * ranks}", "run_dir=run"]
    run += ["train.micro_batch_size=32", f"parallel.nproc={ranks}"]
    needed = make_plan(compose_config(run), "npu").memory.total
    variables = stand_in_variables(devices=ranks, memory_bytes=needed // 2)
    failed = launch(tmp_path, *run, status=1, variables=variables).stderr
    warning, _, error = failed.partition("Error: ")
    assert warning.count("may run out of memory") == 1
    assert "ran out of device memory (NPU out of memory" in error and "Traceback" not in failed
    assert advised(error) == advised(warning)
    followed = launch(tmp_path, *run, *advised(error), variables=variables).stderr
    assert "out of memory" not in followed
    assert summary(tmp_path / "run")["status"] == "finished"
