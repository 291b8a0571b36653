"""Attention over the whole score matrix, and random calls to compare with it."""

from types import SimpleNamespace

import torch
from hypothesis import strategies as st

from launcher.devices.kernels import portable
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
def cases(draw, sizes=(4, 6)):
    """Arguments of `variant_attention`."""
    lengths = draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))
    segments = portable.Segments(tuple(lengths), CPU) if len(lengths) > 1 else None
    rows, earlier = (1, 0) if segments else (draw(st.integers(1, 2)), draw(st.integers(0, 9)))
    groups, size, value_size = (
        draw(st.integers(1, 3)),
        *draw(st.tuples(*[st.sampled_from(sizes)] * 2)),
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


def core_for(sinks, scoring, dtype):
    from launcher.model.attention.core import CoreAttention

    config = SimpleNamespace(
        attention_dropout=scoring.dropout, sequence_parallel=True, params_dtype=dtype
    )
    heads = 0 if sinks is None else len(sinks)
    return CoreAttention(config, scoring.scale, scoring.window, scoring.soft_cap, heads)


def through_the_module(query, key, value, sinks, scoring, segments, natural_order=None):
    from launcher.model.attention import RowLayout, spans

    core = core_for(sinks, scoring, key.dtype)
    weights = {} if sinks is None else {"softmax_offset": sinks}
    layout = RowLayout(segments=segments, natural_order=natural_order)
    if natural_order is not None:
        lengths = segments.lengths if segments else [len(natural_order)]
        place = torch.distributed.get_rank(), torch.distributed.get_world_size()
        layout.spans = spans.of_context_rank(lengths, natural_order, *place)
    options = {"packed_seq_params": layout}
    output = torch.func.functional_call(core, weights, (query, key, value, None), options)
    return output.unflatten(2, (query.shape[2], -1))


def assert_close_in_16_bits(kernel, arguments, share=2e-2):
    """Within `share` of the largest value, against fp32 on the same rounded inputs."""

    def cast(dtype):
        return [
            part.detach().bfloat16().to(dtype).requires_grad_() if torch.is_tensor(part) else part
            for part in arguments
        ]

    found = results_of("attention", kernel, cast(torch.bfloat16))
    expected = results_of("attention", whole_matrix, cast(torch.float32))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == torch.bfloat16
        limit = share * max(1.0, float(theirs.abs().max()))
        torch.testing.assert_close(ours.float(), theirs, rtol=0, atol=limit)
