"""The stand-in NPU refuses what the real one does. Otherwise passing on it would show nothing."""

import sys

import pytest

from tests.launch.commands import launch
from tests.support.configs import small_config
from tests.support.stand_in import stand_in_variables

pytestmark = pytest.mark.engine


def refusals(config, rank):
    import torch
    import torch.distributed as dist
    import torch_npu

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=rank.device)

    future, heads = ones(2048, 2048, dtype=torch.bool).triu(1), ones(4, 1, 8)

    def attend(query=heads, layout="SBH", mask=future, **more):
        options = {"atten_mask": mask, "sparse_mode": 3} | more
        return torch_npu.npu_fusion_attention(query, heads, heads, 1, layout, **options)

    many = list(range(1025))
    calls = {
        "nothing": attend,
        "mixed devices": lambda: ones(2) + torch.ones(2),
        "writing to the host": lambda: torch.ones(()).add_(ones()),
        "numpy": lambda: ones(2).numpy(),
        "a host generator": lambda: ones(2).normal_(generator=torch.Generator()),
        "a host tensor in a collective": lambda: dist.all_reduce(torch.ones(2)),
        "reducing bytes": lambda: dist.all_reduce(ones(2, dtype=torch.uint8)),
        "a strided collective": lambda: dist.all_reduce(ones(4)[::2]),
        "mixed types": lambda: attend(heads.half()),
        "a small mask": lambda: attend(mask=future[:4, :4]),
        "a float mask": lambda: attend(mask=future.float()),
        "an inverted mask": lambda: attend(mask=~future),
        "too many samples": lambda: attend(
            layout="TND", actual_seq_qlen=many, actual_seq_kvlen=many
        ),
        "16-bit sinks": lambda: attend(sink=ones(1).half()),
        "too many sinks": lambda: attend(sink=ones(2)),
        "an empty band": lambda: attend(sparse_mode=4, pre_tockens=-1, next_tockens=0),
        "empty SwiGLU": lambda: torch_npu.npu_swiglu(ones(0, 8)),
        "strided SwiGLU": lambda: torch_npu.npu_swiglu(ones(8, 8).t()),
        "a narrower norm weight": lambda: torch_npu.npu_rms_norm(ones(2, 8), ones(8).half()),
        "half a rope table": lambda: torch_npu.npu_rotary_mul(
            ones(2, 1, 1, 8), *ones(2, 2, 1, 1, 4)
        ),
    }
    accepted = []
    for name, call in calls.items():
        try:
            call()
        except (RuntimeError, TypeError):
            continue
        accepted.append(name)
    return accepted


def test_it_refuses_what_the_device_refuses(one_npu, tmp_path):
    assert one_npu.call(refusals, small_config(tmp_path, "train.device=npu")) == [["nothing"]]


def quirks(config, rank):
    import torch

    from launcher.devices.hardware import find_device

    tensor = torch.ones(2, device="cuda")
    redirected = tensor.is_cuda, torch.cuda.is_available(), tensor.double().dtype == torch.float32
    return redirected, str(tensor.device), find_device("auto").type


@pytest.mark.slow
@pytest.mark.both_releases
def test_npus_that_pass_for_cuda_devices_are_still_npus(two_npus, tmp_path):
    config = small_config(tmp_path, "train.device=npu", "parallel.nproc=2")
    expected = [((True, True, True), f"npu:{index}", "npu") for index in range(2)]
    assert two_npus.call(quirks, config) == expected


def kernels_at_the_operators_limits(config, rank):
    import torch

    from launcher.devices.kernels import kernels_for, portable
    from launcher.devices.kernels.trial import results_of

    outcomes = [
        outcome
        for dtype in (torch.float32, torch.bfloat16, torch.float16)
        for outcome in kernels_for(rank.device, dtype).outcomes
    ]
    torch.manual_seed(0)
    angles, lengths = torch.randn(1, 1000, 1, 32), (2,) * 1030
    cases = [
        ("swiglu", [torch.randn(0, 8)], []),
        ("swiglu", [torch.randn(8, 4).t()], []),
        ("geglu", [torch.randn(0, 8)], []),
        ("rotate", [torch.randn(1, 1000, 1, 64)], [angles.cos(), angles.sin()]),
        (
            "packed_attention",
            [torch.randn(2060, 1, heads, 8) for heads in (2, 1, 1)],
            [portable.Segments(lengths, rank.device), 0.3, 0.0],
        ),
    ]
    for operation, inputs, rest in cases:
        results = []
        for kernels, device in (
            (kernels_for(rank.device, torch.float32), "npu"),
            (portable, "cpu"),
        ):
            arguments = [each.detach().to(device).requires_grad_() for each in inputs]
            arguments += [each.to(device) if torch.is_tensor(each) else each for each in rest]
            found = results_of(operation, getattr(kernels, operation), arguments)
            results.append([each.cpu() for each in found])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    return outcomes


def test_every_kernel_passes_its_trial_and_keeps_to_the_operators_limits(one_npu, tmp_path):
    config = small_config(tmp_path, "train.device=npu")
    (outcomes,) = one_npu.call(kernels_at_the_operators_limits, config)
    assert [outcome for outcome in outcomes if not outcome.active] == []
    assert len(outcomes) == 30


def variants_of_attention(config, rank):
    import torch
    from hypothesis import given, settings
    from torch_npu._records import calls

    from launcher.devices.kernels import kernels_for, portable
    from tests.support.attention import assert_matches_whole_matrix, cases, through_the_module

    def on_device(kernel):
        def run(*arguments):
            moved = [each.to(rank.device) if torch.is_tensor(each) else each for each in arguments]
            return kernel(*moved).cpu()

        return run

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(cases())
    def check(arguments):
        assert_matches_whole_matrix(on_device(through_the_module), arguments)

    kernels_for(rank.device, torch.float32)
    before = calls.copy()
    check()
    # With values of the identity, the output is the dropped weights, which backward must redraw.
    query, key = torch.randn(2, 300, 1, 1, 4, device=rank.device)
    value = torch.eye(300).view(300, 1, 1, 300).to(rank.device).requires_grad_()
    scoring = portable.Scoring(0.5, dropout=0.5, soft_cap=2.0)
    weights = kernels_for(rank.device, torch.float32).capped_attention(
        query, key, value, None, scoring, None
    )
    (gradient,) = torch.autograd.grad(weights, value, value.detach())
    torch.testing.assert_close(gradient.cpu().squeeze(), weights.detach().cpu().squeeze().t())
    return {name for name, count in calls.items() if count > before.get(name, 0)}


@pytest.mark.slow
def test_windows_and_sinks_go_to_the_operator_and_soft_caps_to_blocks(one_npu, tmp_path):
    (called,) = one_npu.call(variants_of_attention, small_config(tmp_path, "train.device=npu"))
    assert called >= {f"npu_fusion_attention {use}" for use in ("SBH", "TND", "band", "sink")}


MADE_UNDER_A_DEVICE = """
import torch, torch_npu
from launcher.engine.imports import imported_once
imported_once("torch_npu.contrib.transfer_to_npu")
for device in ("meta", "npu"):
    with torch.device(device):
        print(torch.empty(1).device.type)
"""


@pytest.mark.slow
def test_a_default_device_still_works_after_the_redirection(tmp_path):
    """In a new process, because torch lists its constructors only once."""
    variables = stand_in_variables(devices=1)
    ended = launch(
        tmp_path, "-c", MADE_UNDER_A_DEVICE, program=[sys.executable], variables=variables
    )
    assert ended.stdout.split()[-2:] == ["meta", "npu"]
