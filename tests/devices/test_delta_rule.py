"""The chunked delta rule against the token-by-token recurrence, and its convolution."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from launcher.devices.kernels import choose, cuda, delta_rule
from launcher.devices.kernels.causal_conv import causal_conv_silu
from launcher.devices.kernels.delta_rule import gated_delta_rule
from launcher.devices.kernels.portable import Segments
from launcher.devices.kernels.trial import results_of
from launcher.doctor.probes.formulas import gated_delta_rule as recurrence

CPU = torch.device("cpu")
LENGTHS = st.lists(st.integers(1, 70), min_size=1, max_size=3).map(tuple)


def random_inputs(length, rows=1, repeats=2, decay=0.03, sizes=(6, 5), dtype=torch.float64):
    torch.manual_seed(length)
    query, key = (torch.randn(length, rows, 2, sizes[0]) for _ in range(2))
    value = torch.randn(length, rows, 2 * repeats, sizes[1])
    log_decay, beta = torch.rand(2, length, rows, 2 * repeats)
    return [part.to(dtype) for part in (query, key, value, -decay * log_decay, beta)]


def results(kernel, inputs, *others):
    inputs = [part.detach().requires_grad_() for part in inputs]
    return results_of("gated_delta_rule", kernel, [*inputs, *others])


def largest_error(inputs, bounds=None):
    """Of the output and the gradients, each as a share of its norm."""
    expected = results(recurrence, [part.double() for part in inputs], bounds)
    pairs = zip(results(gated_delta_rule, inputs, bounds), expected, strict=True)
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max()


@pytest.mark.slow
@settings(max_examples=10)
@given(LENGTHS, st.integers(1, 2), st.integers(1, 3), st.sampled_from([0, 0.03, 1, 60]))
@example((1, 63, 70, 130), 1, 2, 0.03)
@example((200,), 2, 1, 0.03)
def test_outputs_and_gradients_are_the_recurrences(lengths, rows, repeats, decay):
    bounds = Segments(lengths, CPU).bounds if len(lengths) > 1 else None
    inputs = random_inputs(sum(lengths), rows, repeats, decay)
    with mock.patch.object(delta_rule, "SPAN", 2 * delta_rule.CHUNK):
        found = results(gated_delta_rule, inputs, bounds)
    torch.testing.assert_close(found, results(recurrence, inputs, bounds), rtol=0, atol=1e-10)


def test_a_sample_is_not_touched_by_the_one_before_it():
    inputs, bounds = random_inputs(150, dtype=torch.float32), Segments((70, 80), CPU).bounds
    before = gated_delta_rule(*inputs, bounds)
    inputs[2][:70] *= 1e20
    assert gated_delta_rule(*inputs, bounds)[70:].equal(before[70:])


def test_slow_decays_keep_their_digits_after_fast_ones():
    inputs = random_inputs(64, dtype=torch.float32)
    inputs[3][:40], inputs[3][5] = -25, -torch.inf
    assert largest_error(inputs) < 1e-6


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_16_bits_with_keys_that_are_alike(dtype, limit):
    """Such keys make the triangular system as hard as it gets."""
    inputs = random_inputs(150, sizes=(16, 16), dtype=dtype)
    inputs[1] += 1
    assert largest_error(inputs) < limit


def test_it_keeps_little_beside_its_inputs():
    inputs = random_inputs(512, repeats=1, sizes=(128, 128), dtype=torch.float32)
    output = gated_delta_rule(*(part.requires_grad_() for part in inputs), None)
    kept = sum(part.untyped_storage().nbytes() for part in output.grad_fn.saved_tensors)
    assert kept < sum(part.nbytes for part in inputs) + output.nbytes


@settings(max_examples=15)
@given(LENGTHS, st.integers(1, 2), st.integers(1, 5))
@example((1, 2, 5), 1, 4)
def test_the_convolution_is_torchs_on_each_sample(lengths, rows, width):
    def plain(values, weight, segments):
        samples = values.flatten(2).permute(1, 2, 0).split(lengths, dim=2)
        padded = (functional.pad(sample, (width - 1, 0)) for sample in samples)
        mixed = torch.cat([functional.conv1d(each, weight, groups=6) for each in padded], dim=2)
        return functional.silu(mixed).permute(2, 0, 1).reshape(values.shape)

    torch.manual_seed(width)
    inputs = torch.randn(sum(lengths), rows, 2, 5).double()[..., :3], torch.randn(6, 1, width)
    inputs = [part.double() for part in inputs]
    segments = Segments(lengths, CPU) if len(lengths) > 1 else None
    found, expected = (results(each, inputs, segments) for each in (causal_conv_silu, plain))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [True, False])
def test_flas_kernel_is_used_if_it_passes_its_trial(monkeypatch, restarts):
    def mock_kernel(q, k, v, g, beta, *, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        assert use_qk_l2norm_in_kernel and q.shape[:3] == v.shape[:3] and len(q) == 1
        assert q.dtype == k.dtype == v.dtype != torch.float32
        by_position = (part.transpose(0, 1).float() for part in (q, k, v, g, beta))
        output = recurrence(*by_position, cu_seqlens if restarts else None)
        return output.transpose(0, 1).to(v.dtype), None

    package = SimpleNamespace(chunk_gated_delta_rule=mock_kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", package)
    candidates = [each for each in cuda.CANDIDATES if each.operation == "gated_delta_rule"]
    (outcome,) = choose(candidates, CPU, torch.bfloat16, with_trial=True).outcomes
    assert outcome.active if restarts else "differs from torch" in outcome.why
