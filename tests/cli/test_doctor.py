import subprocess
import sys
from importlib.metadata import version

import pytest

from launcher.__main__ import main
from launcher.devices.hardware import processor_has_bf16


def doctor(preamble=""):
    script = (
        f"import sys; {preamble}\nfrom launcher.__main__ import main; sys.exit(main(['doctor']))"
    )
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.engine
def test_doctor_names_versions_devices_and_each_fast_path_with_its_reason():
    from launcher.devices.fast_paths import report
    from launcher.optim.kernels import update_outcomes

    result = doctor()
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    text = " ".join(result.stdout.split())
    assert f"megatron-core {version('megatron-core')}" in text
    assert "train.device=auto takes" in text and "Ready to train." in text
    assert report() and update_outcomes()
    for name, is_active, why, *_ in (*report(), *update_outcomes()):
        assert " ".join(f"{name} {'on' if is_active else 'off'} {why}".split()) in text


def test_doctor_says_whether_a_cpu_has_its_bf16_kernels():
    import torch

    from launcher.devices.fast_paths import report

    if torch.accelerator.is_available():
        pytest.skip("the report is of the accelerator")
    found = {each.name: each for each in report()}
    assert (found["rms_norm (bf16)"].active, found["rms_norm (bf16)"].why) == (True, "in bf16")
    experts = found["grouped_matmul (tiled_experts)"]
    assert experts.active == processor_has_bf16()
    assert "in bf16" in experts.why


def test_a_kernel_that_works_in_one_precision_is_still_named_broken_in_the_other():
    from launcher.devices.choosing import Outcome
    from launcher.devices.fast_paths import _in_either_precision

    works, broken = Outcome("norm", True), Outcome("norm", False, "it is wrong", broken=True)
    assert _in_either_precision(works, broken)[1:] == (True, "in fp32; in bf16, it is wrong", True)
    assert _in_either_precision(broken, works)[1:] == (True, "in bf16; in fp32, it is wrong", True)


def test_doctor_explains_a_torch_that_does_not_import():
    result = doctor("sys.modules['torch'] = None")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"pydantic {version('pydantic')}" in " ".join(result.stdout.split())
    assert "PROBLEM" in result.stdout and "Problems under: Devices" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--json", "--json: it needs --train"),
        ("train.device=cpu", "train.device: it needs --train"),
        ("--train parallel.tensor=2", "parallel.tensor: doctor chooses its own"),
        ("--train model=llama3_8b", "model: doctor chooses its own"),
        ("--train train.devise=cpu", "Did you mean train.device?"),
        ("--train train.precision=int4", "train.precision: "),
        ("--train plugins=[not_there]", "plugins: importing not_there failed"),
        ("--train --only layuot", "Did you mean layout?"),
        ("--train train.device=cuda env.CUDA_VISIBLE_DEVICES=-1", "no CUDA device was found"),
    ],
)
@pytest.mark.slow_after(3)
def test_what_would_have_no_effect_is_refused(capsys, arguments, message):
    assert main(["doctor", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert message in output.err and output.out == ""
