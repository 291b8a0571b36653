"""Kernels for Ascend NPU, from torch_npu."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import optional_module
from launcher.devices.kernels import Candidate, grouped, portable
from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.portable import Segments
from launcher.devices.kernels.rotation import Rotation

# npu_fusion_attention's modes that align at the last position, and the one mask size they take.
RIGHT_DOWN_CAUSAL, BAND = 3, 4
MASK_SIZE = 2048
# npu_grouped_matmul's split_item, its two values of group_type, and its group_list_type.
ONE_OUTPUT, BY_ROWS, BY_SUMMED_DIMENSION, LIST_OF_ENDS = 3, 0, 2, 0
# The operators' documented limits.
MOST_PACKED_SEQUENCES = 1024
ROPE_ROW_LIMIT, ROPE_SIZE_LIMIT = 1000, 896


def _grouped(left: Tensor, right: Tensor, ends: Tensor, group_type: int) -> Tensor:
    return optional_module("torch_npu").npu_grouped_matmul(
        [left],
        [right],
        group_list=ends.long(),
        split_item=ONE_OUTPUT,
        group_type=group_type,
        group_list_type=LIST_OF_ENDS,
    )[0]


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if len(ends) == 1:  # which the operator refuses
        return rows @ matrices[0]
    return _grouped(rows.contiguous(), matrices, ends, BY_ROWS)


def add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    if len(ends) == 1:
        portable.add_matmul(totals[0], left.t(), right)
        return
    products = _grouped(left.contiguous().t(), right.contiguous(), ends, BY_SUMMED_DIMENSION)
    grouped.add_unless_empty(totals, products.reshape(totals.shape), ends)


def _rms_norm(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_rms_norm = optional_module("torch_npu").npu_rms_norm
    return lambda hidden, weight, epsilon: npu_rms_norm(hidden, weight, epsilon=epsilon)[0]


def _swiglu(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_swiglu = optional_module("torch_npu").npu_swiglu

    def swiglu(hidden: Tensor) -> Tensor:
        # An expert can be sent no tokens.
        return (
            npu_swiglu(hidden.contiguous(), dim=-1) if hidden.numel() else portable.swiglu(hidden)
        )

    return swiglu


def _geglu(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_geglu = optional_module("torch_npu").npu_geglu

    def geglu(hidden: Tensor) -> Tensor:
        if not hidden.numel():
            return portable.geglu(hidden)
        # 1 is the tanh form.
        return npu_geglu(hidden, dim=-1, approximate=1, activate_left=True)[0]

    return geglu


def _rotate(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_rotary_mul = optional_module("torch_npu").npu_rotary_mul

    def turn(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = (torch.cat([part, part], dim=-1).to(heads.dtype) for part in (cos, sin))
        return npu_rotary_mul(heads, cos, sin)

    def turn_back(upstream: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return turn(upstream.contiguous(), cos, -sin)

    def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        _, rows, _, size = heads.shape
        is_too_large = rows >= ROPE_ROW_LIMIT or size >= ROPE_SIZE_LIMIT
        if size != 2 * cos.shape[-1] or size % 64 or is_too_large:
            return portable.rotate(heads, cos, sin)
        # The operator's own backward would keep the heads.
        return Rotation.apply(turn, turn_back, heads, cos, sin)

    return rotate


@cache
def _future_mask(device: torch.device) -> Tensor:
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def _fusion_attention(
    heads: list[Tensor],
    count: int,
    layout: str,
    sinks: Tensor | None,
    scoring: Scoring,
    **options: Any,
) -> Tensor:
    if scoring.window:
        options |= {"pre_tockens": scoring.window - 1, "next_tockens": 0}
    if sinks is not None:
        options["sink"] = sinks.float()
    return optional_module("torch_npu").npu_fusion_attention(
        *heads,
        count,
        layout,
        atten_mask=_future_mask(heads[0].device),
        scale=scoring.scale,
        keep_prob=1 - scoring.dropout,
        sparse_mode=BAND if scoring.window else RIGHT_DOWN_CAUSAL,
        **options,
    )[0]


def _on_samples(
    heads: list[Tensor], sinks: Tensor | None, scoring: Scoring, segments: Segments
) -> Tensor:
    outputs, start, count = [], 0, heads[0].shape[2]
    for first in range(0, len(segments.lengths), MOST_PACKED_SEQUENCES):
        ends = list(accumulate(segments.lengths[first : first + MOST_PACKED_SEQUENCES]))
        some = [part.squeeze(1).narrow(0, start, ends[-1]) for part in heads]
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        outputs.append(_fusion_attention(some, count, "TND", sinks, scoring, **lengths))
        start += ends[-1]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def variant_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    segments: Segments | None,
) -> Tensor:
    if scoring.soft_cap:
        return portable.variant_attention(query, key, value, sinks, scoring, segments)
    heads = portable.of_one_size(query, key, value)
    if segments is None:
        flat = [part.flatten(2) for part in heads]
        output = _fusion_attention(flat, query.shape[2], "SBH", sinks, scoring)
    else:
        output = _on_samples(heads, sinks, scoring, segments)
    return portable.first_values(output.view(heads[0].shape), value.shape[-1])


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    return variant_attention(query, key, value, None, Scoring(scale, dropout), None)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    return variant_attention(query, key, value, None, Scoring(scale, dropout), segments)


CANDIDATES = (
    Candidate("grouped_matmul", "npu_grouped_matmul", lambda dtype: grouped_matmul),
    Candidate(
        "add_grouped_matmul", "npu_grouped_matmul, gradients", lambda dtype: add_grouped_matmul
    ),
    Candidate("rms_norm", "npu_rms_norm", _rms_norm),
    Candidate("swiglu", "npu_swiglu", _swiglu),
    Candidate("geglu", "npu_geglu", _geglu),
    Candidate("rotate", "npu_rotary_mul", _rotate),
    Candidate("attention", "npu_fusion_attention", lambda dtype: attention),
    Candidate("packed_attention", "npu_fusion_attention, packed", lambda dtype: packed_attention),
    Candidate("window_attention", "npu_fusion_attention, band", lambda dtype: variant_attention),
    Candidate("sink_attention", "npu_fusion_attention, sinks", lambda dtype: variant_attention),
)
