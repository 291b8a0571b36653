"""The FP8 matmuls, under CUDA's conditions."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.devices.kernels import Candidate, fp8, fp8_values
from launcher.devices.kernels.fp8_values import Scaled
from launcher.devices.precision import require_precision
from launcher.errors import UserError
from launcher.model.linear.fp8 import Matmuls
from launcher.train.monitor.throughput import peak_teraflops
from tests.support.fp8 import E4M3, E5M2, AsOnCuda, hoppers_kernels

CPU = torch.device("cpu")
WIDTHS = st.sampled_from([16, 48])


def three_matmuls(hidden, weight, upstream):
    weight.main_grad = torch.zeros(weight.shape)
    with AsOnCuda():
        inputs = Scaled(*Matmuls.input_factor(hidden, None))
        gradients = Matmuls.gradient_factor(upstream)
        for _ in range(2):
            Matmuls.add_weight_gradient(weight.main_grad, gradients, inputs)
        of_inputs = Matmuls.input_gradient(gradients, Matmuls.weight_factor(weight))
        return Matmuls.output(inputs, weight), of_inputs, weight.main_grad / 2


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(1, 40), WIDTHS, WIDTHS, st.sampled_from([1e-12, 1.0, 1e6]))
def test_any_token_count_and_magnitude_gives_the_rounded_factors_product(
    tokens, inputs, outputs, size
):
    from launcher.doctor.probes.fp8_kernels import rounded

    torch.manual_seed(tokens)
    hidden, weight = torch.randn(inputs, tokens).t().bfloat16(), torch.randn(outputs, inputs)
    weight, upstream = weight.bfloat16(), (size * torch.randn(tokens, outputs)).bfloat16()
    found = three_matmuls(hidden, weight, upstream)
    hidden, weight, upstream = rounded(hidden), rounded(weight), rounded(upstream, E5M2)
    expected = hidden @ weight.t(), upstream @ weight, upstream.t() @ hidden
    for ours, theirs, share in zip(found, expected, (2**-8, 2**-8, 1e-5), strict=True):
        assert (ours - theirs).abs().max() <= share * theirs.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [nullcontext, hoppers_kernels])
@settings(max_examples=10)
@given(st.lists(st.sampled_from([0, 1, 7, 16, 35]), min_size=1, max_size=4).filter(any), WIDTHS)
def test_experts_with_any_token_counts(kernels, counts, outputs):
    from launcher.doctor.probes.fp8_kernels import expert_results

    torch.manual_seed(0)
    with kernels():
        results = expert_results(CPU, counts, 32, outputs)
    for ours, theirs in results.values():
        assert (ours - theirs).abs().max() <= 2**-8 * theirs.abs().max()


def test_zeros_and_no_tokens_give_zeros():
    weight = torch.ones(16, 32).bfloat16()
    for tokens in (3, 0):
        hidden = weight.new_zeros(tokens, 32)
        with AsOnCuda():
            factor = Scaled(*Matmuls.input_factor(hidden, None))
            assert Matmuls.output(factor, weight).equal(hidden[:, :16])


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_value_that_is_not_finite_is_not_hidden(bad, dtype):
    values, scale = fp8.quantised(torch.tensor([[1.0, bad]]).bfloat16(), dtype)
    assert not (values.float() * scale).isfinite().all()


def test_a_kernel_that_rounds_otherwise_fails_its_trial():
    def truncating(values, scale, dtype):
        return fp8_values.cast(values.trunc(), scale, dtype)

    candidates = [
        Candidate("cast", "wrong", lambda dtype: truncating),
        Candidate("transpose", "not padded", lambda dtype: lambda values: values.t().contiguous()),
        Candidate("cast", "right", lambda dtype: fp8_values.cast),
    ]
    assert [each.active for each in fp8.choose(candidates, CPU).outcomes] == [False, False, True]


@pytest.mark.slow
def test_cudas_kernels_each_trace_as_one_graph(monkeypatch):
    plain_compile = torch.compile
    monkeypatch.setattr(fp8, "optional_module", lambda name: None)
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **more: plain_compile(f, backend="eager", **more),
    )
    assert all(each.active for each in fp8.choose(fp8.CUDA_CANDIDATES[:3], CPU).outcomes)


def test_a_gpu_before_ada_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A10")
    require_precision("bf16", torch.device("cuda"))
    with pytest.raises(UserError, match=r"8\.9 or above .* NVIDIA A10 has 8\.6\. Use train"):
        require_precision("fp8", torch.device("cuda"))


@pytest.mark.slow
def test_mfu_is_against_the_fp8_peak(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3")
    peaks = [peak_teraflops(torch.device("cuda"), precision) for precision in ("bf16", "fp8")]
    assert peaks == pytest.approx([989, 1979], abs=1)
    with AsOnCuda() as seen:
        assert peak_teraflops(CPU, "fp8") > 0
    assert seen.in_fp8 and not seen.wider
