"""Kernels for Ascend NPU, from torch_npu."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import optional_module
from launcher.devices.kernels import Candidate, portable
from launcher.devices.kernels.portable import Segments

# npu_fusion_attention's causal mode, aligned at the last position, and the one mask size it takes.
RIGHT_DOWN_CAUSAL = 3
MASK_SIZE = 2048
# The operators' documented limits.
MOST_PACKED_SEQUENCES = 1024
ROPE_ROW_LIMIT, ROPE_SIZE_LIMIT = 1000, 896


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


def _rotate(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_rotary_mul = optional_module("torch_npu").npu_rotary_mul

    def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        _, rows, _, size = heads.shape
        is_too_large = rows >= ROPE_ROW_LIMIT or size >= ROPE_SIZE_LIMIT
        if size != 2 * cos.shape[-1] or size % 64 or is_too_large:
            return portable.rotate(heads, cos, sin)
        cos, sin = (torch.cat([part, part], dim=-1).to(heads.dtype) for part in (cos, sin))
        return npu_rotary_mul(heads, cos, sin)

    return rotate


@cache
def _future_mask(device: torch.device) -> Tensor:
    return torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool, device=device).triu(1)


def _fusion_attention(
    heads: list[Tensor], count: int, layout: str, scale: float, dropout: float, **lengths: Any
) -> Tensor:
    return optional_module("torch_npu").npu_fusion_attention(
        *heads,
        count,
        layout,
        atten_mask=_future_mask(heads[0].device),
        scale=scale,
        keep_prob=1 - dropout,
        sparse_mode=RIGHT_DOWN_CAUSAL,
        **lengths,
    )[0]


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    heads = [part.flatten(2) for part in (query, key, value)]
    return _fusion_attention(heads, query.shape[2], "SBH", scale, dropout).view(query.shape)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    outputs, start = [], 0
    for first in range(0, len(segments.lengths), MOST_PACKED_SEQUENCES):
        ends = list(accumulate(segments.lengths[first : first + MOST_PACKED_SEQUENCES]))
        heads = [part.squeeze(1).narrow(0, start, ends[-1]) for part in (query, key, value)]
        lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        outputs.append(_fusion_attention(heads, query.shape[2], "TND", scale, dropout, **lengths))
        start += ends[-1]
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).view(query.shape)


CANDIDATES = (
    Candidate("rms_norm", "npu_rms_norm", _rms_norm),
    Candidate("swiglu", "npu_swiglu", _swiglu),
    Candidate("rotate", "npu_rotary_mul", _rotate),
    Candidate("attention", "npu_fusion_attention", lambda dtype: attention),
    Candidate("packed_attention", "npu_fusion_attention, packed", lambda dtype: packed_attention),
)
