"""The layers' arithmetic in plain torch. It runs anywhere, and faster kernels must match it.

Queries, keys and values are [position, row, head, head size], as in Megatron.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Segments:
    """Samples that lie end to end in one row, and cannot see each other."""

    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def bounds(self) -> Tensor:
        bounds = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        return bounds.to(self.device, non_blocking=True)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mm(left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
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


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope, on the first 2 x cos.shape[-1] values of each head. `cos` and `sin` are fp32."""
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    turned = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([*(part.to(heads.dtype) for part in turned), rest], dim=-1)


def softmax_loss_(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Each row's cross-entropy. Given `weights`, `logits` becomes their weighted sum's gradient."""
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


def _lacks_flash_attention(query: Tensor) -> bool:
    """Then torch's only other kernel that shares keys would keep the whole score matrix."""
    return query.is_cuda and (
        query.dtype == torch.float32 or torch.cuda.get_device_capability(query.device)[0] < 8
    )


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    """Causal attention. With fewer queries than keys, the queries are the last positions."""
    query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
    mask = None
    if query.shape[2] != key.shape[2]:
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(query.shape[2], key.shape[2])
    if query.shape[1] != key.shape[1] and (mask is not None or _lacks_flash_attention(query)):
        repeats = query.shape[1] // key.shape[1]
        key, value = (part.repeat_interleave(repeats, dim=1) for part in (key, value))
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output.permute(2, 0, 1, 3)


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
    samples = zip(*(part.split(segments.lengths) for part in (query, key, value)), strict=True)
    return torch.cat([attend(q, k, v, scale, dropout) for q, k, v in samples])
