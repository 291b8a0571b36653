"""Kernels for CUDA, from Transformer Engine, Apex and flash-attn where present, else from torch."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import UnavailableError, optional_module
from launcher.devices.kernels import Candidate, compiled, flash, portable
from launcher.devices.kernels.fallback import with_fallback
from launcher.devices.kernels.grouped import sum_of_rows_in_one_pass
from launcher.devices.kernels.portable import Segments

Kernel = Callable[..., Tensor]
AMPERE, HOPPER = 8, 9


def _require_16_bits(dtype: torch.dtype) -> None:
    if dtype == torch.float32:
        raise UnavailableError("it is for bf16 and fp16")


def _apex_add_matmul(dtype: torch.dtype) -> Callable[..., None]:
    extension = optional_module("fused_weight_gradient_mlp_cuda")

    def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
        extension.wgrad_gemm_accum_fp32(right.contiguous(), left.t().contiguous(), total)

    return add_matmul


def _mixed_add_matmul(dtype: torch.dtype) -> Callable[..., None]:
    _require_16_bits(dtype)

    def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    return add_matmul


def _apex_rms_norm(dtype: torch.dtype) -> Callable[..., Tensor]:
    norms = optional_module("apex.normalization.fused_layer_norm")
    optional_module("fused_layer_norm_cuda")
    return lambda hidden, weight, epsilon: norms.fused_rms_norm_affine(
        hidden, weight, weight.shape, epsilon
    )


def _transformer_engine_swiglu(dtype: torch.dtype) -> Callable[..., Tensor]:
    fused = optional_module("transformer_engine.pytorch.ops").SwiGLU()
    # A rank's experts can be sent no tokens.
    return lambda hidden: fused(hidden) if hidden.numel() else portable.swiglu(hidden)


def _with_triton(build: Callable[[], Kernel]) -> Callable[[torch.dtype], Kernel]:
    def load(dtype: torch.dtype) -> Kernel:
        optional_module("triton")
        return build()

    return load


def _transformer_engine_attention(dtype: torch.dtype) -> Callable[..., Tensor]:
    _require_16_bits(dtype)
    engine = optional_module("transformer_engine.pytorch")
    if torch.cuda.get_device_capability()[0] < HOPPER:
        raise UnavailableError("cuDNN takes packed rows from Hopper on")
    # Where no fused kernel suits, it would pad every sample and keep all scores. Now it raises.
    os.environ.setdefault("NVTE_UNFUSED_ATTN", "0")

    @cache
    def layer(heads: int, head_size: int, groups: int, scale: float) -> Any:
        return engine.DotProductAttention(
            heads,
            head_size,
            num_gqa_groups=groups,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            softmax_scale=scale,
        )

    def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Any:
        longest = max(segments.lengths)
        return layer(*query.shape[1:], key.shape[1], scale)(
            query,
            key,
            value,
            cu_seqlens_q=segments.bounds,
            cu_seqlens_kv=segments.bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )

    return with_fallback(
        "Transformer Engine attention", _on_one_row(attend), portable.packed_attention
    )


def _on_one_row(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapts a kernel that takes [token, head, head size] and has no dropout."""

    def packed_attention(
        query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
    ) -> Tensor:
        if not flash.takes(query, value, dropout):
            return portable.packed_attention(query, key, value, segments, scale, dropout)
        flat = (part.squeeze(1).contiguous() for part in portable.of_one_size(query, key, value))
        output = attend(*flat, segments, scale).view(*query.shape[:3], -1)
        return portable.first_values(output, value.shape[-1])

    return packed_attention


def _fla_delta_rule(dtype: torch.dtype) -> Kernel:
    _require_16_bits(dtype)
    in_chunks = optional_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def gated_delta_rule(
        query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, bounds: Any
    ) -> Tensor:
        # Its older releases take as many key heads as value heads, and do not check.
        if (repeats := value.shape[2] // key.shape[2]) > 1:
            query, key = (part.repeat_interleave(repeats, dim=2) for part in (query, key))
        by_row = (part.transpose(0, 1) for part in (query, key, value, log_decay, beta))
        output, _ = in_chunks(*by_row, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)
        return output.transpose(0, 1).contiguous()

    return with_fallback("FLA's delta rule", gated_delta_rule, portable.gated_delta_rule)


def _flash_variant(operation: str, name: str, build: Callable[[], Kernel]) -> Candidate:
    def load(dtype: torch.dtype) -> Kernel:
        _require_16_bits(dtype)
        if torch.cuda.get_device_capability()[0] < AMPERE:
            raise UnavailableError("flash attention runs from Ampere on")
        return with_fallback(name, build(), getattr(portable, operation))

    return Candidate(operation, name, load)


CANDIDATES = (
    Candidate("add_matmul", "Apex weight gradients", _apex_add_matmul),
    Candidate("add_matmul", "16-bit matmuls into fp32 gradients", _mixed_add_matmul),
    Candidate(
        "add_grouped_matmul",
        "compiled sum of experts' gradients",
        _with_triton(compiled.add_grouped_matmul),
    ),
    Candidate("sum_of_rows", "fused return from experts", lambda dtype: sum_of_rows_in_one_pass),
    Candidate("rms_norm", "Apex RMSNorm", _apex_rms_norm),
    Candidate("swiglu", "Transformer Engine SwiGLU", _transformer_engine_swiglu),
    Candidate("swiglu", "compiled SwiGLU", _with_triton(compiled.swiglu)),
    Candidate("geglu", "compiled GeGLU", _with_triton(compiled.geglu)),
    Candidate("clamped_swiglu", "compiled clamped SwiGLU", _with_triton(compiled.clamped_swiglu)),
    Candidate("rotate", "compiled rope", _with_triton(compiled.rotate)),
    Candidate("softmax_loss_", "compiled cross-entropy", _with_triton(compiled.softmax_loss_)),
    Candidate(
        "softmax_statistics", "compiled split loss", _with_triton(compiled.softmax_statistics)
    ),
    Candidate(
        "softmax_gradient_",
        "compiled split loss's gradient",
        _with_triton(compiled.softmax_gradient_),
    ),
    Candidate("gated_delta_rule", "FLA's delta rule", _fla_delta_rule),
    Candidate("packed_attention", "Transformer Engine attention", _transformer_engine_attention),
    _flash_variant("packed_attention", "variable-length flash attention", flash.on_packed_rows),
    _flash_variant("window_attention", "flash attention in windows", flash.with_windows_and_sinks),
    _flash_variant("sink_attention", flash.WITH_SINKS, flash.with_windows_and_sinks),
    _flash_variant("capped_attention", "flash-attn with soft caps", flash.with_soft_caps),
)
