"""The checks of `doctor --train` on all CUDA devices, one test each. `make test-gpu` runs these."""

import pytest
import torch

from launcher import Config
from launcher.doctor.checks import all_checks, run_check, start
from launcher.doctor.machine import Machine
from launcher.doctor.settings import Settings

pytestmark = pytest.mark.gpu

SETTINGS = Settings.of(Config(train={"device": "cuda"}), ["train.device"])
CHECKS = all_checks(SETTINGS)


@pytest.fixture(scope="module")
def machine():
    with Machine(SETTINGS) as machine:
        started = start(machine)
        assert started.status == "passed", started.detail
        yield machine


@pytest.mark.parametrize("name", CHECKS)
def test_doctors_check(machine, name):
    result = run_check(CHECKS[name], machine)
    if result.status == "skipped":
        pytest.skip(result.detail)
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_rows_have_a_kernel_of_their_own_in_16_bits(dtype):
    from launcher.devices.kernels import kernels_for, portable

    kernels = kernels_for(torch.device("cuda", 0), dtype)
    assert (kernels.packed_attention is portable.packed_attention) == (dtype == torch.float32)
