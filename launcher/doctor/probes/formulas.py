"""What each layer kernel must compute, written out plainly. They share no code with the kernels."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from launcher.devices.kernels.portable import Segments

QUERIES_AT_ONCE = 256


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    total += left @ right


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return hidden / (hidden.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return gate * gate.sigmoid() * up


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = torch.complex(*heads.chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag], -1)


def softmax_loss_(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    rows, log_sums = torch.arange(len(logits)), logits.logsumexp(1)
    losses = log_sums - logits[rows, labels]
    logits.sub_(log_sums[:, None]).exp_()
    logits[rows, labels] -= 1
    logits *= weights[:, None]
    return losses


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        grouped = queries.unflatten(2, (keys.shape[2], -1)) * scale
        scores = torch.einsum("qbghd,kbgd->bghqk", grouped, keys)
        is_future = torch.ones(len(queries), len(keys), dtype=torch.bool)
        scores = scores.masked_fill(is_future.triu(len(keys) - len(queries) + 1), -torch.inf)
        return torch.einsum("bghqk,kbgd->qbghd", scores.softmax(-1), values).flatten(2, 3)

    # In blocks that backward computes again, because all the scores would take gigabytes.
    end, outputs = len(key) - len(query), []
    for block in query.split(QUERIES_AT_ONCE):
        end += len(block)
        outputs.append(checkpoint(attend, block, key[:end], value[:end], use_reentrant=False))
    return torch.cat(outputs)


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    start, outputs = 0, []
    for length in segments.lengths:
        own = slice(start, start + length)
        outputs.append(attention(query[own], key[own], value[own], scale, dropout))
        start += length
    return torch.cat(outputs)
