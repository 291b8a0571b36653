"""`doctor --train` as a user runs it: on sound machines, and on broken ones."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.stand_in import stand_in_variables

pytestmark = pytest.mark.slow

NEEDS_MORE_RANKS = {"layout/tensor_pipeline", "layout/tensor_expert"}
NEEDS_MORE_RANKS |= {"layout/tensor_pipeline_context", "layout/tensor_all_to_all"}


def doctor(*arguments, only=(), variables=None):
    """The exit status, the report, and its checks by name."""
    command = [sys.executable, "-m", "launcher", "doctor", "--train", "--json", *arguments]
    result = subprocess.run(
        [*command, *(f"--only={name}" for name in only)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (variables or {}),
        capture_output=True,
        text=True,
    )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    return result.returncode, report, {check["name"]: check for check in report["checks"]}


def having(status, checks):
    return {name: check["detail"] for name, check in checks.items() if check["status"] == status}


def small_npus(count):
    """Too small for the full sizes, however fast the host is."""
    return stand_in_variables(devices=count, memory_bytes=8 << 30)


def with_faults(*faults):
    return "train.device=cpu", "plugins=[tests.doctor.faults]", f"env.FAULTS={' '.join(faults)}"


def test_the_cpu_passes():
    status, report, checks = doctor()
    assert (status, having("failed", checks)) == (0, {})
    assert having("skipped", checks).keys() == {*NEEDS_MORE_RANKS, "offload"}
    assert (report["format_version"], report["device"], report["ranks"]) == (1, "cpu", 2)
    assert report["versions"]["megatron-core"] == version("megatron-core")
    active = {each["name"] for each in report["kernels"]["fp32"] if each["active"]}
    assert "rotate (in_place)" in active
    assert checks["all_reduce"]["measurements"]["bus_bytes_per_s"] > 0
    assert checks["speed/moe"]["measurements"].keys() >= {"tokens_per_s", "mfu"}


def test_one_stand_in_npu_passes():
    status, report, checks = doctor("train.device=npu", variables=small_npus(1))
    assert (status, having("failed", checks), report["device"]) == (0, {}, "npu")
    layouts = {name for name in checks if name.startswith("layout/")}
    in_fp8 = {name for name in checks if "fp8" in name}
    compiled = {name for name in checks if name.startswith("compile/")}
    skipped = {"device", "all_reduce", *layouts, *in_fp8, *compiled}
    assert having("skipped", checks).keys() == skipped
    assert "Ascend 950" in checks["losses/dense/fp8"]["detail"]
    assert "npu_fusion_attention" in checks["kernel/trials"]["detail"]


@pytest.mark.engine
def test_two_stand_in_npus_pass_what_needs_both():
    # As overrides, the variables must reach the process that looks for devices too.
    variables = [f"env.{name}={value}" for name, value in small_npus(2).items()]
    only = ["device", "all_reduce", "resume", "memory/dense", "kernel/rms_norm", "offload"]
    # tests/train/test_npu.py trains in every layout.
    only += ["layout/sharded", "layout/pipeline", "layout/expert", *NEEDS_MORE_RANKS]
    status, report, checks = doctor("train.precision=bf16", *variables, only=only)
    assert (status, having("failed", checks)) == (0, {})
    assert (report["device"], report["ranks"], len(report["devices"])) == ("npu", 2, 2)
    assert having("skipped", checks).keys() == NEEDS_MORE_RANKS


def test_kernels_that_are_wrong_only_at_real_sizes_fail_and_the_rest_reports():
    status, report, checks = doctor(
        *with_faults("wrong_norm_when_wide", "swiglu_raises_when_wide"),
        *("train.precision=fp32", "parallel.nproc=1", "env.SITE_TOKEN=not-for-the-public"),
        only=["losses/dense", "kernel/trials", "kernel/rms_norm", "kernel/swiglu", "kernel/rotate"],
    )
    failed = having("failed", checks)
    assert status == 1 and failed.keys() == {"kernel/rms_norm", "kernel/swiglu"}
    assert "4096" in failed["kernel/rms_norm"] and "heads" not in failed["kernel/rms_norm"]
    assert "RuntimeError: no tiling, with $SITE_TOKEN" in failed["kernel/swiglu"]
    assert "not-for-the-public" not in json.dumps(report)
    passed = having("passed", checks)
    assert passed.keys() == {"start", "losses/dense/fp32", "kernel/trials", "kernel/rotate"}
    assert "faulty rms_norm" in passed["kernel/trials"]


def test_each_kind_of_check_notices_its_fault():
    faults = {
        "large_sums_are_left_out": ["all_reduce"],
        "updates_hoard_memory": ["memory/dense"],
        "samples_see_each_other": ["packing", "losses/packed/fp32", "kernel/packed_attention"],
        "mask_starts_at_the_first_key": ["layout/context", "kernel/attention"],
        "wrong_updates": ["optimizer/sgd", "update/sgd", "update/adamw"],
        "moments_are_read_as_zeros": ["resume"],
        "rejected_kernel": ["kernel/trials"],
    }
    noticing = {name for names in faults.values() for name in names}
    sound = {"start", "layout/tensor", "optimizer/adamw", "update/lars"}
    status, _, checks = doctor(*with_faults(*faults), "train.precision=fp32", only=noticing | sound)
    failed = having("failed", checks)
    assert (status, failed.keys(), having("passed", checks).keys()) == (1, noticing, sound)
    assert [text for text in failed.values() if 'File "' in text] == []


def test_a_machine_that_starts_no_rank_still_gets_its_report(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so is missing')")
    status, report, checks = doctor(f"env.PYTHONPATH={tmp_path}")
    assert status == 1 and report["versions"]["torch"] == version("torch")
    assert "libcudart.so is missing" in checks.pop("start")["detail"]
    assert checks and having("skipped", checks).keys() == checks.keys()
