"""The layers' arithmetic in plain torch. It runs anywhere, and faster kernels must match it.

Queries, keys and values are [position, row, head, head size], as in Megatron.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.kernels.blocked_attention import Scoring, blocked_attention
from launcher.devices.kernels.delta_rule import gated_delta_rule as gated_delta_rule
from launcher.devices.kernels.grouped import add_grouped_matmul as add_grouped_matmul
from launcher.devices.kernels.grouped import grouped_matmul as grouped_matmul
from launcher.devices.kernels.grouped import sum_of_rows as sum_of_rows

# gpt-oss's gate is x * sigmoid(GATE_SLOPE * x).
GATE_SLOPE = 1.702
LOWEST_LOGIT = torch.finfo(torch.float32).min
SOFTMAX_PIECE = 1024


@dataclass(frozen=True)
class Segments:
    """Samples that lie end to end in one row, and cannot see each other."""

    lengths: tuple[int, ...]
    device: torch.device
    # Where a segment has more keys than queries. Its queries are then the last positions.
    key_lengths: tuple[int, ...] | None = None

    @cached_property
    def host_bounds(self) -> Tensor:
        """[2, segments + 1]: those of the queries, and those of the keys."""
        both = self.lengths, self.key_lengths or self.lengths
        return torch.tensor([[0, *accumulate(each)] for each in both], dtype=torch.int32)

    @cached_property
    def bounds(self) -> Tensor:
        return self.host_bounds[0].to(self.device, non_blocking=True)

    @cached_property
    def key_bounds(self) -> Tensor:
        if self.key_lengths in (None, self.lengths):
            return self.bounds
        return self.host_bounds[1].to(self.device, non_blocking=True)

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> list[tuple[Tensor, ...]]:
        """The three parts of each segment."""
        keys, values = (part.split(self.key_lengths or self.lengths) for part in (key, value))
        return list(zip(query.split(self.lengths), keys, values, strict=True))


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mm(left, right, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` is fp32 whatever the factors are."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def geglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return functional.gelu(gate, approximate="tanh") * up


def clamped_swiglu(gate_and_up: Tensor, limit: float) -> Tensor:
    """gpt-oss's activation."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(gate * GATE_SLOPE) * (up.clamp(-limit, limit) + 1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope, on the first 2 x cos.shape[-1] values of each head. `cos` and `sin` are fp32."""
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(part.to(heads.dtype) for part in turned), rest], dim=-1)


def softmax_loss_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Each row's cross-entropy. Given `weights`, `logits` becomes their weighted sum's gradient."""
    if torch.compiler.is_compiling():
        return _softmax_loss_to_compile_(logits, labels, weights)
    log_probabilities = torch.log_softmax(logits, dim=1, dtype=torch.float32)
    return loss_from_log_softmax_(log_probabilities, labels, weights, logits)


def loss_from_log_softmax_(
    log_probabilities: Tensor, labels: Tensor, weights: Tensor | None, gradient: Tensor
) -> Tensor:
    losses = -log_probabilities.gather(1, labels[:, None]).squeeze(1)
    if weights is not None:
        probabilities = log_probabilities.exp_()
        probabilities.scatter_(1, labels[:, None], torch.expm1(-losses)[:, None])
        torch.mul(probabilities, weights[:, None], out=gradient)
    return losses


def _softmax_loss_to_compile_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """A scatter, or a gather of probabilities, would have them all written out in fp32."""
    largest, log_sum = _statistics_by_pieces(logits)
    losses = largest - logits.gather(1, labels[:, None]) + log_sum
    if weights is not None:
        is_label = torch.arange(logits.shape[1], device=labels.device) == labels[:, None]
        slopes = torch.where(is_label, torch.expm1(-losses), (logits - largest - log_sum).exp())
        logits.copy_(slopes * weights[:, None])
    return losses.squeeze(1)


def _statistics_by_pieces(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[row, 1]: the largest logit, and the log of the sum of exp(logit - largest).

    A piece stays in registers. A whole row would be read in loads of half the size.
    """
    whole = logits.shape[1] - logits.shape[1] % SOFTMAX_PIECE
    parts = [logits[:, :whole].unflatten(1, (-1, SOFTMAX_PIECE))] if whole else []
    parts += [logits[:, None, whole:]] if whole < logits.shape[1] else []
    by_piece = [_largest_and_sum(part) for part in parts]
    largest = reduce(torch.maximum, [own.amax(1, keepdim=True) for own, _ in by_piece])
    totals = [(sums * (own - largest).exp()).sum(1, keepdim=True) for own, sums in by_piece]
    return largest, reduce(torch.add, totals).log()


def softmax_statistics(logits: Tensor) -> Tensor:
    """[2, rows] in fp32: each row's largest logit, and its sum of exp(logit - largest)."""
    return torch.stack(_largest_and_sum(logits))


def _largest_and_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    # A share of the vocabulary can be all padding, which is minus infinity.
    largest = logits.amax(dim=-1).float().clamp(min=LOWEST_LOGIT)
    return largest, (logits - largest[..., None]).exp_().sum(dim=-1)


def softmax_gradient_(logits: Tensor, largest: Tensor, factors: Tensor) -> None:
    """Each row of `logits` becomes its factor times exp(logit - largest), rounded once."""
    logits.copy_((logits - largest[:, None]).exp_().mul_(factors[:, None]))


def of_one_size(*heads: Tensor) -> list[Tensor]:
    """Queries, keys and values, padded with zeros for a kernel that takes only one head size."""
    size = max(part.shape[-1] for part in heads)
    return [
        part if part.shape[-1] == size else functional.pad(part, (0, size - part.shape[-1]))
        for part in heads
    ]


def first_values(output: Tensor, size: int) -> Tensor:
    """Undoes `of_one_size`."""
    return output if output.shape[-1] == size else output[..., :size]


def fused_kernel(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> str | None:
    """What torch's fused attention takes here: "groups", "single heads" or nothing.

    Beyond that, torch would hold all scores, or on CPU a mask of their size.
    """
    if query.device.type == "cpu":
        is_square = len(query) == len(key) and query.shape[-1] == value.shape[-1]
        is_dense = all(part.stride(-1) == 1 for part in (query, key, value))
        return "groups" if is_square and is_dense and not dropout else None
    # Not `is_cuda`, which torch_npu makes true of NPU tensors.
    if query.device.type != "cuda":
        return None
    cuda, groups = torch.backends.cuda, key.shape[2]
    query, key, value = (part.permute(1, 2, 0, 3) for part in of_one_size(query, key, value))
    if cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, False, True)):
        return "groups"
    call = cuda.SDPAParams(query[:, :groups], key, value, None, dropout, False, False)
    return "single heads" if cuda.can_use_efficient_attention(call) else None


@cache
def _lower_right_mask_class() -> Callable[[int, int], Tensor]:
    # Not at the top, because it takes seconds to import.
    from torch.nn.attention.bias import CausalBias, CausalVariant

    class LowerRightMask(CausalBias):
        def __new__(cls, *arguments: object) -> "LowerRightMask":
            # torch's own takes its arguments for a shape, and reserves 8 bytes for each score.
            return Tensor._make_subclass(cls, torch.empty(0))

    return partial(LowerRightMask, CausalVariant.LOWER_RIGHT)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """Causal attention. With fewer queries than keys, the queries are the last positions."""
    if (fused := fused_kernel(query, key, value, dropout)) is None:
        return blocked_attention(query, key, value, None, Scoring(scale, dropout))
    mask = None if len(query) == len(key) else _lower_right_mask_class()(len(query), len(key))
    size = value.shape[-1]
    query, key, value = (part.permute(1, 2, 0, 3) for part in of_one_size(query, key, value))
    attend = partial(
        functional.scaled_dot_product_attention,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
    )
    groups = key.shape[1]
    if query.shape[1] == groups or fused == "groups":
        output = attend(query, key, value, enable_gqa=query.shape[1] != groups)
    else:
        # One head of each group at a time, so that keys and values are never repeated.
        turns = query.unflatten(1, (groups, -1)).unbind(2)
        output = torch.stack([attend(heads, key, value) for heads in turns], dim=2).flatten(1, 2)
    return first_values(output.permute(2, 0, 1, 3), size)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    dropout: float,
    attend: Callable[..., Tensor] = attention,
) -> Tensor:
    """One call for each sample, so the cost is the sum of their squared lengths."""
    samples = segments.split(query, key, value)
    return torch.cat([attend(q, k, v, scale, dropout) for q, k, v in samples])


def variant_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    segments: Segments | None,
    attend: Callable[..., Tensor] = blocked_attention,
) -> Tensor:
    """Attention with any of a window, a soft cap and sinks, on plain or packed rows.

    `sinks` has a logit for each head, which takes a share of its softmax and has no value.
    """
    if segments is None:
        return attend(query, key, value, sinks, scoring)
    samples = segments.split(query, key, value)
    return torch.cat([attend(q, k, v, sinks, scoring) for q, k, v in samples])


# Three operations, because a vendor's kernel may have one of them and lack another.
window_attention = capped_attention = sink_attention = variant_attention
