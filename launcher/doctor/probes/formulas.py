"""What each layer kernel must compute, written out plainly. They share no code with the kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.portable import Segments

QUERIES_AT_ONCE = 256
STATES_AT_ONCE = 32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    total += left @ right


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


def add_grouped_matmul(totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    lefts, rights = (each.tensor_split(ends[:-1].tolist()) for each in (left, right))
    totals += torch.stack([a.t() @ b for a, b in zip(lefts, rights, strict=True)])


def sum_of_rows(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return hidden / (hidden.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return gate * gate.sigmoid() * up


def geglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return gate * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2 * up


def clamped_swiglu(gate_and_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    gate, up = torch.where(gate > limit, limit, gate), torch.where(up > limit, limit, up)
    return gate * (1.702 * gate).sigmoid() * (torch.where(up < -limit, -limit, up) + 1)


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


def softmax_statistics(logits: Tensor) -> Tensor:
    largest = logits.max(1).values
    return torch.stack([largest, (logits.logsumexp(1) - largest).exp()])


def softmax_gradient_(logits: Tensor, largest: Tensor, factors: Tensor) -> None:
    logits.exp_().mul_((factors / largest.exp())[:, None])


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, bounds: Any
) -> Tensor:
    def unit(heads: Tensor) -> Tensor:
        heads = heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return heads.repeat_interleave(value.shape[2] // heads.shape[2], dim=2)

    def steps(state: Tensor, first: int, *block: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for position, (q, k, v, decay, strength) in enumerate(zip(*block, strict=True), first):
            state = state * decay[..., None, None] * (position not in starts)
            update = strength[..., None] * (v - (k[..., None, :] @ state).squeeze(-2))
            state = state + k[..., None] * update[..., None, :]
            outputs.append((q[..., None, :] @ state).squeeze(-2))
        return state, torch.stack(outputs)

    starts, blocks = [] if bounds is None else bounds.tolist(), []
    tokens = unit(query), unit(key), value, log_decay.exp(), beta
    state = value.new_zeros(*value.shape[1:3], key.shape[-1], value.shape[-1])
    # In blocks that backward computes again, because all the states would take gigabytes.
    for first in range(0, len(value), STATES_AT_ONCE):
        block = (part[first : first + STATES_AT_ONCE] for part in tokens)
        state, outputs = checkpoint(steps, state, first, *block, use_reentrant=False)
        blocks.append(outputs)
    return torch.cat(blocks) * key.shape[-1] ** -0.5


def _one_sequence(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring
) -> Tensor:
    window = scoring.window or len(key)

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        grouped = queries.unflatten(2, (keys.shape[2], -1)) * scoring.scale
        scores = torch.einsum("qbghd,kbgd->bghqk", grouped, keys)
        if scoring.soft_cap:
            scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
        positions = torch.arange(len(keys))
        ages = positions[-len(queries) :, None] - positions
        scores = scores.masked_fill((ages < 0) | (ages >= window), -torch.inf)
        if sinks is not None:
            column = sinks.view(keys.shape[2], -1, 1, 1).expand_as(scores[..., :1])
            scores = torch.cat([scores, column], -1)
        weights = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("bghqk,kbgd->qbghd", weights, values).flatten(2, 3)

    # In blocks that backward computes again, because all the scores would take gigabytes.
    end, outputs = len(key) - len(query), []
    for block in query.split(QUERIES_AT_ONCE):
        seen = slice(max(0, end - window), end + len(block))
        outputs.append(checkpoint(attend, block, key[seen], value[seen], use_reentrant=False))
        end += len(block)
    return torch.cat(outputs)


def _variant_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    segments: Segments | None,
) -> Tensor:
    if segments is None:
        return _one_sequence(query, key, value, sinks, scoring)
    start, outputs = 0, []
    for length in segments.lengths:
        own = slice(start, start + length)
        outputs.append(_one_sequence(query[own], key[own], value[own], sinks, scoring))
        start += length
    return torch.cat(outputs)


window_attention = capped_attention = sink_attention = _variant_attention


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
    return _one_sequence(query, key, value, None, Scoring(scale))


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    return _variant_attention(query, key, value, None, Scoring(scale), segments)
