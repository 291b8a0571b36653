"""The core of attention in each variant, against the whole score matrix."""

from types import SimpleNamespace
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.devices.kernels import blocked_attention, portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.trial import results_of

CPU = torch.device("cpu")


def whole_matrix(query, key, value, sinks, scoring, segments):
    key, value = (t.repeat_interleave(query.shape[2] // t.shape[2], dim=2) for t in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * scoring.scale
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    position = torch.arange(len(key))
    sample = torch.repeat_interleave(torch.tensor(segments.lengths if segments else [len(key)]))
    age = position[:, None] - position
    sees = (age >= 0) & (age < (scoring.window or len(key))) & (sample[:, None] == sample)
    scores = scores.masked_fill(~sees[-len(query) :], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : len(key)].contiguous()
    weights = torch.nn.functional.dropout(weights, scoring.dropout)
    return torch.einsum("bhqk,kbhd->qbhd", weights, value)


@st.composite
def cases(draw):
    """Arguments of `variant_attention`."""
    lengths = draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))
    segments = portable.Segments(tuple(lengths), CPU) if len(lengths) > 1 else None
    rows, earlier = (1, 0) if segments else (draw(st.integers(1, 2)), draw(st.integers(0, 9)))
    groups, size, value_size = (
        draw(st.integers(1, 3)),
        *draw(st.tuples(*[st.sampled_from([4, 6])] * 2)),
    )
    heads, keys = groups * draw(st.integers(1, 3)), sum(lengths) + earlier
    torch.manual_seed(keys)
    shapes = [(keys - earlier, rows, heads, size), (keys, rows, groups, size)]
    inputs = [torch.randn(shape) for shape in (*shapes, (keys, rows, groups, value_size))]
    sinks = (2 * torch.randn(heads)).requires_grad_() if draw(st.booleans()) else None
    window, soft_cap = draw(st.none() | st.integers(1, 24)), draw(st.sampled_from([None, 1.5]))
    scoring = Scoring(0.7, 0.0, window, soft_cap)
    return [*(part.requires_grad_() for part in inputs), sinks, scoring, segments]


def assert_matches_whole_matrix(kernel, arguments):
    found, expected = [], []
    for results, function in ((found, kernel), (expected, whole_matrix)):
        torch.manual_seed(1)
        results += results_of("attention", function, arguments)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@settings(max_examples=60)
@given(cases(), st.sampled_from([1, 300, 10_000]))
def test_blocks_of_any_size_match_the_whole_matrix(arguments, scores):
    sizes = {"MOST_QUERIES": 6, "FEWEST_QUERIES": 3, "SCORES_ON_CPU": scores}
    with mock.patch.multiple(blocked_attention, **sizes):
        assert_matches_whole_matrix(portable.variant_attention, arguments)


def through_the_module(query, key, value, sinks, scoring, segments):
    from launcher.model.attention import CoreAttention, RowLayout

    config = SimpleNamespace(attention_dropout=0.0, sequence_parallel=False, params_dtype=key.dtype)
    heads = 0 if sinks is None else len(sinks)
    core = CoreAttention(config, scoring.scale, scoring.window, scoring.soft_cap, heads)
    weights = {} if sinks is None else {"softmax_offset": sinks}
    options = {"packed_seq_params": RowLayout(segments=segments)}
    output = torch.func.functional_call(core, weights, (query, key, value, None), options)
    return output.unflatten(2, (query.shape[2], -1))


@settings(max_examples=40)
@given(cases())
def test_the_module_picks_a_kernel_that_has_all_its_settings(arguments):
    assert_matches_whole_matrix(through_the_module, arguments)
