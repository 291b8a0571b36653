"""Windows, sinks and soft caps on flash attention, whose operators are played by the CPU."""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings

from launcher.devices.kernels import choose, cuda, flash, portable, traced
from launcher.devices.kernels.fallback import without_fallbacks
from launcher.devices.kernels.trial import ATTENTION_VARIANTS
from tests.support.attention import CPU, assert_close_in_16_bits, cases, whole_matrix

CANDIDATES = [each for each in cuda.CANDIDATES if each.operation in ATTENTION_VARIANTS]


def scores_of(q, k, cu_q, cu_k, max_q, max_k, causal, scale, window, softcap=0.0):
    """[head, query, key]. Each sequence's last query is aligned with its last key."""
    assert q.is_contiguous() and k.is_contiguous() and q.dtype == torch.bfloat16
    assert cu_q.dtype == cu_k.dtype == torch.int32 and q.shape[2] % 8 == 0
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    before, after = window[0], 0 if causal else window[1]
    blocks = []
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        blocks.append(((ahead <= after) | (after < 0)) & ((-ahead <= before) | (before < 0)))
    scores = torch.einsum("qhd,khd->hqk", q.float(), for_each_head(k, q)) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    return scores.masked_fill(~torch.block_diag(*blocks), -torch.inf)


def for_each_head(shared, q):
    assert shared.shape[2] == q.shape[2]
    return shared.float().repeat_interleave(q.shape[1] // shared.shape[1], dim=1)


def weighted(scores, v, q):
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), for_each_head(v, q)).to(q.dtype)


@contextmanager
def flash_on_cpu(capability=(8, 0)):
    """The operators are registered, so that torch checks each call against the real schema."""
    calls = []

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        calls.append("torch")
        sides = window["window_size_left"], window["window_size_right"]
        scores = scores_of(q, k, cu_q, cu_k, max_q, max_k, causal, scale, sides)
        return weighted(scores, v, q), scores.logsumexp(-1), *torch.zeros(3, 0)

    def backward(upstream, q, k, v, output, log_sum, *rest, scale, **window):
        """As the kernel does, it trusts the output and the sums that it is given."""
        sides = window["window_size_left"], window["window_size_right"]
        weights = (scores_of(q, k, *rest[:4], rest[5], scale, sides) - log_sum[..., None]).exp()
        upstream = upstream.float()
        of_weights = torch.einsum("qhd,khd->hqk", upstream, for_each_head(v, q))
        of_scores = weights * (of_weights - (upstream * output).sum(-1).t()[..., None]) * scale
        of_q = torch.einsum("hqk,khd->qhd", of_scores, for_each_head(k, q))
        of_k, of_v = (
            torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (k.shape[1], -1)).sum(2)
            for pair in ((of_scores, q.float()), (weights, upstream))
        )
        return tuple(each.to(q.dtype) for each in (of_q, of_k, of_v))

    def varlen(q, k, v, *bounds, softmax_scale, causal, window_size, softcap, deterministic):
        calls.append("flash-attn")
        return weighted(scores_of(q, k, *bounds, causal, softmax_scale, window_size, softcap), v, q)

    with (
        pytest.MonkeyPatch.context() as patch,
        torch.library._scoped_library("aten", "IMPL") as aten,
    ):
        aten.impl("_flash_attention_forward", forward, "CPU")
        aten.impl("_flash_attention_backward", backward, "CPU")
        patch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=varlen))
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        yield calls


@pytest.mark.parametrize(("capability", "is_used"), [((8, 0), True), ((7, 5), False)])
def test_each_variant_passes_its_trial_from_ampere_on(capability, is_used):
    with flash_on_cpu(capability) as calls:
        outcomes = choose(CANDIDATES, CPU, torch.bfloat16, with_trial=True).outcomes
    assert [(each.active, each.broken) for each in outcomes] == [(is_used, False)] * 3
    assert set(calls) == ({"torch", "flash-attn"} if is_used else set())


@settings(max_examples=30)
@given(cases(sizes=(8, 16)))
def test_each_variant_matches_the_whole_matrix(arguments):
    query, _, _, sinks, scoring, segments = arguments
    operation = "capped_attention" if sinks is None and scoring.soft_cap else "sink_attention"
    with flash_on_cpu() as calls, without_fallbacks():
        kernels = choose(CANDIDATES, CPU, torch.bfloat16, with_trial=False)
        assert_close_in_16_bits(getattr(kernels, operation), arguments, share=5e-2)
    longest = max(segments.lengths) if segments else len(query)
    assert bool(calls) == (longest > 1 and (sinks is None or not scoring.soft_cap))


@pytest.mark.parametrize("has_flash", [True, False])
@settings(max_examples=20)
@given(arguments=cases(sizes=(8, 16)))
def test_a_compiled_layers_operator_matches_the_whole_matrix(has_flash, arguments):
    def operator(query, key, value, sinks, scoring, segments):
        bounds = None if segments is None else segments.host_bounds
        options = scoring.scale, scoring.window, scoring.soft_cap
        return torch.ops.launcher.attention(query, key, value, sinks, bounds, *options)[0]

    query, _, _, _, scoring, segments = arguments
    with flash_on_cpu() as calls, pytest.MonkeyPatch.context() as patch:
        kernels = choose(CANDIDATES * has_flash, CPU, torch.bfloat16, with_trial=False)
        patch.setattr(traced, "kernels_for", lambda device, dtype: kernels)
        assert_close_in_16_bits(operator, arguments, share=5e-2)
    longest = max(segments.lengths) if segments else len(query)
    assert bool(calls) == (has_flash and longest > 1 and not scoring.soft_cap)


def test_segments_with_more_keys_than_queries_in_several_rows():
    torch.manual_seed(0)
    segments, scoring = portable.Segments((3, 5), CPU, (6, 11)), portable.Scoring(0.3, window=7)
    heads = [
        torch.randn(length, 2, count, 8).bfloat16() for length, count in ((8, 4), (17, 2), (17, 2))
    ]
    with flash_on_cpu() as calls:
        found = flash.with_windows_and_sinks()(*heads, None, scoring, segments)
    parts = segments.split(*(each.float() for each in heads))
    expected = torch.cat([whole_matrix(*each, None, scoring, None) for each in parts])
    torch.testing.assert_close(found.float(), expected, atol=3e-2, rtol=0)
    assert calls == ["torch"]
