"""Kernels for Ascend NPU, from torch_npu."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels import Candidate, optional_module, portable
from launcher.devices.kernels.portable import Segments

# npu_fusion_attention's causal mode, aligned at the last position, and the one mask size it takes.
RIGHT_DOWN_CAUSAL = 3
MASK_SIZE = 2048


def _rms_norm(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_rms_norm = optional_module("torch_npu").npu_rms_norm
    return lambda hidden, weight, epsilon: npu_rms_norm(hidden, weight, epsilon=epsilon)[0]


def _swiglu(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_swiglu = optional_module("torch_npu").npu_swiglu
    return lambda hidden: npu_swiglu(hidden, dim=-1)


def _rotate(dtype: torch.dtype) -> Callable[..., Tensor]:
    npu_rotary_mul = optional_module("torch_npu").npu_rotary_mul

    def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if heads.shape[-1] != 2 * cos.shape[-1] or heads.shape[-1] % 64:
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
    heads = [part.squeeze(1) for part in (query, key, value)]
    ends = list(accumulate(segments.lengths))
    return _fusion_attention(
        heads, query.shape[2], "TND", scale, dropout, actual_seq_qlen=ends, actual_seq_kvlen=ends
    ).view(query.shape)


CANDIDATES = (
    Candidate("rms_norm", "npu_rms_norm", _rms_norm),
    Candidate("swiglu", "npu_swiglu", _swiglu),
    Candidate("rotate", "npu_rotary_mul", _rotate),
    Candidate("attention", "npu_fusion_attention", lambda dtype: attention),
    Candidate("packed_attention", "npu_fusion_attention, packed", lambda dtype: packed_attention),
)
