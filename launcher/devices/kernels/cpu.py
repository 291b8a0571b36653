"""Kernels for the CPU: fewer passes over memory, and less kept for backward, than autograd's."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.devices.extensions import UnavailableError
from launcher.devices.hardware import processor_has_bf16
from launcher.devices.kernels import Candidate, cpu_softmax, cpu_widened, native, portable
from launcher.devices.kernels.blocked_attention import (
    Method,
    Scoring,
    blocked_attention,
    usual_method,
)
from launcher.devices.kernels.first_order import higher_orders_by_formula
from launcher.devices.kernels.grouped import sum_of_rows_in_one_pass
from launcher.devices.kernels.rotation import Rotation

aten = torch.ops.aten

# With a side shorter than this, oneDNN's set-up costs more than it gains.
SHORTEST_ONEDNN_SIDE = 96
# oneDNN returns a new tensor. Made in tiles, it stays in the cache and leaves no hole in the heap.
TILE = 1024
# On shorter rows and narrower heads, torch's own attention is faster than blocks.
SHORTEST_BLOCKED_ROW, NARROWEST_BLOCKED_HEAD = 512, 64


@cache
def _mkl_holds_back() -> bool:
    """MKL does not use AVX-512 on AMD's processors, and oneDNN does.

    Decided from the hardware, not by timing, so that a resumed run computes the same bits.
    """
    if torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
            is_amd = "AuthenticAMD" in facts.read(256)
            return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


def _is_large(left: Tensor, right: Tensor) -> bool:
    return min(*left.shape, right.shape[1]) >= SHORTEST_ONEDNN_SIDE


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), None, "none", [], "")


def onednn_matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if not _is_large(left, right):
        return torch.mm(left, right, out=out)
    if out is None:
        return _onednn(left, right)
    for tile, columns in zip(out.split(TILE, 1), right.split(TILE, 1), strict=True):
        tile.copy_(_onednn(left, columns))
    return out


def onednn_add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not _is_large(left, right):
        total.addmm_(left, right)
        return
    for tile, rows in zip(total.split(TILE), left.split(TILE), strict=True):
        tile.add_(_onednn(rows, right))


def _are_large(groups: int, rows: int, *sides: int) -> bool:
    """Whether a call of oneDNN for each group repays its cost."""
    return min(rows // groups, *sides) >= SHORTEST_ONEDNN_SIDE


def onednn_grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if not _are_large(len(ends), *rows.shape, matrices.shape[2]):
        return portable.grouped_matmul(rows, matrices, ends)
    return torch.cat(list(map(onednn_matmul, rows.tensor_split(ends[:-1].tolist()), matrices)))


def onednn_add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    if not _are_large(len(ends), *left.shape, right.shape[1]):
        portable.add_grouped_matmul(totals, left, right, ends)
        return
    lefts, rights = (each.tensor_split(ends[:-1].tolist()) for each in (left, right))
    for total, own_left, own_right in zip(totals, lefts, rights, strict=True):
        onednn_add_matmul(total, own_left.t(), own_right)


# oneDNN's operator has no batches, so a block is one group.
ONEDNN_BLOCKS = Method(256, 0, matmul=lambda left, right: _onednn(left[0], right[0])[None])


def _fast_blocks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    """oneDNN, which also serves torch in bf16, compiles for each shape. Long rows repay that."""
    method = usual_method(query.device)
    if len(query) >= SHORTEST_BLOCKED_ROW and not scoring.dropout:
        if query.dtype == torch.bfloat16:
            method = method._replace(multiplies_in_16_bits=True)
        elif (scoring.window or len(key)) >= SHORTEST_BLOCKED_ROW:
            method = ONEDNN_BLOCKS
    return blocked_attention(query, key, value, sinks, scoring, method)


def onednn_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float
) -> Tensor:
    is_short = len(query) < SHORTEST_BLOCKED_ROW
    # In bf16, blocks gain only where several wide query heads share their keys.
    is_wide = query.shape[-1] >= 2 * NARROWEST_BLOCKED_HEAD
    gains = query.dtype == torch.float32 or (is_wide and query.shape[2] > key.shape[2])
    prefers_torch = query.shape[-1] < NARROWEST_BLOCKED_HEAD or not gains
    if is_short or (prefers_torch and portable.fused_kernel(query, key, value, dropout)):
        return portable.attention(query, key, value, scale, dropout)
    return _fast_blocks(query, key, value, None, Scoring(scale, dropout))


def _where_mkl_holds_back(kernel: Callable[..., Any]) -> Callable[[torch.dtype], Any]:
    def load(dtype: torch.dtype) -> Callable[..., Any]:
        if dtype != torch.float32 or not _mkl_holds_back():
            raise UnavailableError("it helps only in fp32 on AMD processors with AVX-512")
        # Each row length leaves its own compiled matmuls there, of about 1 MB each.
        for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache_size, "128")
        return kernel

    return load


def _where_blocks_gain(kernel: Callable[..., Any]) -> Callable[[torch.dtype], Any]:
    def load(dtype: torch.dtype) -> Callable[..., Any]:
        if dtype != torch.bfloat16:
            return _where_mkl_holds_back(kernel)(dtype)
        if not processor_has_bf16():
            raise UnavailableError("this processor has no bf16 matmuls")
        return kernel

    return load


# These work in place in fp32. 16-bit values are widened first, so that they are rounded once.
class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = norms.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(hidden, weight, inverse)
        context.formula = lambda hidden, weight, _: portable.rms_norm(hidden, weight, epsilon)
        return (hidden * inverse).mul_(weight).to(hidden.dtype)

    @staticmethod
    @higher_orders_by_formula
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse = (each.float() for each in context.saved_tensors)
        upstream, means = upstream.float().contiguous(), torch.zeros_like(inverse)
        wanted = [True, context.needs_input_grad[1], False]
        # torch's fused LayerNorm backward with a mean of 0, less its term for the mean.
        gradient, weight_gradient, _ = aten.native_layer_norm_backward(
            upstream, hidden, weight.shape, means, inverse.contiguous(), weight, None, wanted
        )
        mean_term = (upstream @ weight)[..., None].mul_(inverse).div_(len(weight))
        return gradient.add_(mean_term), weight_gradient, None


class _GatedUnit(torch.autograd.Function):
    """function(gate) * up. `function` and `slope` are an aten operator and its backward."""

    @staticmethod
    def forward(
        context: Any, gate_and_up: Tensor, function: Any, slope: Any, options: dict[str, str]
    ) -> Tensor:
        context.save_for_backward(gate_and_up)
        context.operators = function, slope, options
        context.formula = portable.swiglu if function is aten.silu else portable.geglu
        gate, up = gate_and_up.float().chunk(2, dim=-1)
        activated: Tensor = function(gate, **options)
        return activated.mul_(up).to(gate_and_up.dtype)

    @staticmethod
    @higher_orders_by_formula
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        function, slope, options = context.operators
        gate_and_up, upstream = context.saved_tensors[0].float(), upstream.float()
        gradient = torch.empty_like(gate_and_up)
        (gate, up), (of_gate, of_up) = gate_and_up.chunk(2, dim=-1), gradient.chunk(2, dim=-1)
        torch.mul(upstream, up, out=of_gate)
        slope.grad_input(of_gate, gate, **options, grad_input=of_gate)
        function.out(gate, **options, out=of_up).mul_(upstream)
        return gradient, None, None, None


def _swiglu(gate_and_up: Tensor) -> Tensor:
    return _GatedUnit.apply(gate_and_up, aten.silu, aten.silu_backward, {})


def _geglu(gate_and_up: Tensor) -> Tensor:
    return _GatedUnit.apply(gate_and_up, aten.gelu, aten.gelu_backward, {"approximate": "tanh"})


@cache
def _just_above(limit: float, dtype: torch.dtype) -> float:
    return float(torch.nextafter(*torch.tensor([limit, torch.inf], dtype=dtype)))


class _ClampedSwiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_up: Tensor, limit: float) -> Tensor:
        context.save_for_backward(gate_and_up)
        context.limit, context.formula = limit, partial(portable.clamped_swiglu, limit=limit)
        gate, up = gate_and_up.chunk(2, dim=-1)
        gate = gate.clamp(max=limit)
        gate.mul_((gate * portable.GATE_SLOPE).sigmoid_())
        return up.clamp(-limit, limit).add_(1).mul_(gate)

    @staticmethod
    @higher_orders_by_formula
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (gate_and_up,), limit = context.saved_tensors, context.limit
        gradient = torch.empty_like(gate_and_up)
        (gate, up), (of_gate, of_up) = gate_and_up.chunk(2, dim=-1), gradient.chunk(2, dim=-1)
        # A clamp passes the gradient at its limit. hardtanh, which is faster, only inside it.
        beyond = _just_above(limit, gate.dtype)
        clamped = gate.clamp(max=limit)
        steeper = clamped * portable.GATE_SLOPE
        inner = aten.silu_backward(up.clamp(-limit, limit).add_(1).mul_(upstream), steeper)
        aten.hardtanh_backward.grad_input(inner, gate, -torch.inf, beyond, grad_input=of_gate)
        inner = clamped.mul_(steeper.sigmoid_()).mul_(upstream)
        aten.hardtanh_backward.grad_input(inner, up, -beyond, beyond, grad_input=of_up)
        return gradient, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = cos.shape[-1]
    sizes = [half, half, heads.shape[-1] - 2 * half]
    result = heads.new_empty(heads.shape)
    first, second, rest = heads.split_with_sizes(sizes, dim=-1)
    new_first, new_second, new_rest = result.split_with_sizes(sizes, dim=-1)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=direction)
    if sizes[2]:
        new_rest.copy_(rest)
    return result


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turn, turn_back = partial(_turned, direction=1), partial(_turned, direction=-1)
    turned: Tensor = Rotation.apply(turn, turn_back, heads.float(), cos, sin)
    return turned.to(heads.dtype)


def _in_fp32(kernel: Callable[..., Tensor]) -> Callable[[torch.dtype], Callable[..., Tensor]]:
    def load(dtype: torch.dtype) -> Callable[..., Tensor]:
        if dtype != torch.float32:
            raise UnavailableError("working in place would round 16-bit values several times")
        return kernel

    return load


def _softmax_loss_in_place_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    return portable.loss_from_log_softmax_(
        torch.log_softmax(logits, dim=1, out=logits), labels, weights, logits
    )


_variants_on_onednn = _where_blocks_gain(partial(portable.variant_attention, attend=_fast_blocks))

CANDIDATES = (
    *native.CANDIDATES,
    Candidate("matmul", "oneDNN matmuls", _where_mkl_holds_back(onednn_matmul)),
    Candidate("add_matmul", "oneDNN weight gradients", _where_mkl_holds_back(onednn_add_matmul)),
    Candidate("grouped_matmul", "oneDNN experts", _where_mkl_holds_back(onednn_grouped_matmul)),
    Candidate(
        "add_grouped_matmul",
        "oneDNN experts' gradients",
        _where_mkl_holds_back(onednn_add_grouped_matmul),
    ),
    Candidate("attention", "oneDNN attention", _where_blocks_gain(onednn_attention)),
    Candidate(
        "packed_attention",
        "oneDNN attention, packed",
        _where_blocks_gain(partial(portable.packed_attention, attend=onednn_attention)),
    ),
    Candidate("window_attention", "oneDNN attention in windows", _variants_on_onednn),
    Candidate("capped_attention", "oneDNN attention with soft caps", _variants_on_onednn),
    Candidate("sink_attention", "oneDNN attention with sinks", _variants_on_onednn),
    Candidate("sum_of_rows", "fused return from experts", lambda dtype: sum_of_rows_in_one_pass),
    Candidate("rms_norm", "fused RMSNorm", lambda dtype: _RmsNorm.apply),
    Candidate("swiglu", "fused SwiGLU", lambda dtype: _swiglu),
    Candidate("geglu", "fused GeGLU", lambda dtype: _geglu),
    Candidate("clamped_swiglu", "fused clamped SwiGLU", lambda dtype: _ClampedSwiglu.apply),
    Candidate("rotate", "fused rope", lambda dtype: _rotate),
    Candidate("softmax_loss_", "in-place cross-entropy", _in_fp32(_softmax_loss_in_place_)),
    *cpu_softmax.CANDIDATES,
    *cpu_widened.CANDIDATES,
)
