"""The gated delta rule in chunks, in plain torch.

Each value head has a state S of [key size, value size], which starts at zero. For each token:

    S = exp(log_decay) S;  S += key (beta (value - key S));  output = query S

Keys have length 1, and queries 1 / sqrt(key size). Inside a chunk, the updates that the tokens
write are the solution of one triangular system, so only the step from chunk to chunk is sequential.
Matmuls take the inputs' dtype. Decays, the system's inverse and the running state are fp32.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.kernels.first_order import first_order

CHUNK = 64
# Forward keeps one state for so many positions, and backward computes the others from it.
SPAN = 512
# A decay below this counts as 0, which also keeps slow subnormal numbers out of the matmuls.
SMALLEST_DECAY = 1e-13
# A log decay that wipes the state.
FORGET = math.log(SMALLEST_DECAY) - 1
NORM_EPSILON = 1e-6


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    bounds: Tensor | None,
) -> Tensor:
    """All are [position, row, head, ...]. Neighbouring value heads share a query and key head.

    Queries and keys are normalised here. The state restarts at `bounds`, as `Segments` has them.
    """
    precise = torch.promote_types(value.dtype, torch.float32)
    log_decay = log_decay.to(precise).clamp(min=FORGET)
    if bounds is not None:
        log_decay = log_decay.index_fill(0, bounds[:-1].long(), FORGET)
    return _DeltaRule.apply(query, key, value, log_decay, beta.to(precise))


class _Terms(NamedTuple):
    """What does not depend on the state, as [chunk, row x value head, position, ...]."""

    # What a token reads from the updates before it in its chunk: for its own, and for its output.
    key_scores: Tensor
    query_scores: Tensor
    # Times beta.
    values: Tensor
    # They read the state that enters the chunk, so they carry the decay since then.
    reading_keys: Tensor
    queries: Tensor
    # They write to the state that leaves the chunk, so they carry the decay until then.
    writing_keys: Tensor
    chunk_decay: Tensor


def _in_chunks(values: Tensor, key_heads: int) -> Tensor:
    """[position, row, head, size] as [chunk, row, key head, its value heads, position, size]."""
    if missing := -len(values) % CHUNK:
        values = torch.cat([values, values.new_zeros(missing, *values.shape[1:])])
    values = values.unflatten(2, (key_heads, -1)).unflatten(0, (-1, CHUNK))
    return values.movedim(1, 4).contiguous()


@cache
def _sums_between(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A linear layer from a chunk's log decays to their sums over (j, i], for each i and j.

    Differences of one running sum would lose the small decays that follow a large one.
    """
    positions = torch.arange(CHUNK, device=device)
    i, j = positions[:, None, None], positions[None, :, None]
    weight, bias = (j < positions) & (positions <= i), (i < j).to(dtype) * FORGET
    return weight.flatten(0, 1).to(dtype), bias.flatten()


def _decay(log_decay: Tensor) -> Tensor:
    return functional.threshold(log_decay.clamp(min=FORGET).exp(), SMALLEST_DECAY, 0.0)


def _with_length(heads: Tensor, length: float) -> Tensor:
    precise = heads.to(torch.promote_types(heads.dtype, torch.float32))
    squares = (precise * precise).sum(-1, keepdim=True)
    return (precise * (torch.rsqrt(squares + NORM_EPSILON) * length)).to(heads.dtype)


def _prepare(inputs: Sequence[Tensor], inverse: Tensor | None = None) -> tuple[_Terms, Tensor]:
    """A span's terms, and the inverse of 1 + `key_scores` unless that is given."""
    query, key, value, log_decay, beta = inputs
    dtype, (key_heads, key_size) = value.dtype, key.shape[2:]
    query, key, value, log_decay, beta = (
        _in_chunks(part, key_heads)
        for part in (query, key, value, log_decay[..., None], beta[..., None])
    )
    query, key = _with_length(query, key_size**-0.5), _with_length(key, 1.0)
    sums = functional.linear(log_decay.squeeze(-1), *_sums_between(key.device, log_decay.dtype))
    between = _decay(sums).unflatten(-1, (CHUNK, CHUNK)).to(dtype)
    since_start = _decay(log_decay.cumsum(-2))
    overlaps = (key @ key.mT).tril(-1) * beta.to(dtype)
    terms = _Terms(
        key_scores=overlaps * between,
        query_scores=(query @ key.mT) * between,
        values=value * beta.to(dtype),
        reading_keys=key * (beta * since_start).to(dtype),
        queries=query * since_start.to(dtype),
        writing_keys=key * between[..., -1, :, None],
        chunk_decay=since_start[..., -1:, :],
    )
    if inverse is None:
        # The decays only rescale the system's rows and columns, so they can be applied after.
        undecayed = _inverse_of_one_plus(overlaps.flatten(0, 3).to(beta.dtype))
        inverse = (undecayed.view_as(between).to(dtype) * between).flatten(1, 3)
    return _Terms(*(term.flatten(1, 3) for term in terms)), inverse


def _inverse_of_one_plus(lower: Tensor) -> Tensor:
    """Of strictly lower triangular matrices, by halves. An NPU's own solver runs on its CPU."""
    half = lower.shape[-1] // 2
    if half == 1:
        return torch.eye(2, dtype=lower.dtype, device=lower.device) - lower
    diagonal = torch.cat([lower[:, :half, :half], lower[:, half:, half:]])
    first, second = _inverse_of_one_plus(diagonal).chunk(2)
    inverse = torch.zeros_like(lower)
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    inverse[:, half:, :half] = (second @ lower[:, half:, :half] @ first).neg_()
    return inverse


def _scan(terms: _Terms, inverse: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and each token's update. Moves `state` on, in place."""
    states = terms.values.new_empty(len(inverse), *state.shape)
    updates = torch.empty_like(terms.values)
    for chunk in range(len(inverse)):
        entering = states[chunk].copy_(state)
        errors = terms.values[chunk] - terms.reading_keys[chunk] @ entering
        torch.bmm(inverse[chunk], errors, out=updates[chunk])
        state.mul_(terms.chunk_decay[chunk]).add_(terms.writing_keys[chunk].mT @ updates[chunk])
    return states, updates


def _term_gradients(
    terms: _Terms, inverse: Tensor, state: Tensor, of_outputs: Tensor, of_state: Tensor
) -> _Terms:
    """Moves `of_state`, the state's gradient, from the span's end to its start, in place."""
    states, updates = _scan(terms, inverse, state.clone())
    of_leaving, of_errors = torch.empty_like(states), torch.empty_like(updates)
    of_updates, of_entering = terms.query_scores.mT @ of_outputs, terms.queries.mT @ of_outputs
    for chunk in reversed(range(len(inverse))):
        of_updates[chunk].add_(terms.writing_keys[chunk] @ of_leaving[chunk].copy_(of_state))
        torch.bmm(inverse[chunk].mT, of_updates[chunk], out=of_errors[chunk])
        of_entering[chunk].sub_(terms.reading_keys[chunk].mT @ of_errors[chunk])
        of_state.mul_(terms.chunk_decay[chunk]).add_(of_entering[chunk])
    return _Terms(
        key_scores=(of_errors @ updates.mT).neg_(),
        query_scores=of_outputs @ updates.mT,
        values=of_errors,
        reading_keys=(of_errors @ states.mT).neg_(),
        queries=of_outputs @ states.mT,
        writing_keys=updates @ of_leaving.mT,
        chunk_decay=(states * of_leaving).sum(-1, keepdim=True).sum(-2, True, dtype=state.dtype),
    )


class _DeltaRule(torch.autograd.Function):
    """Works through one span at a time, so that what it makes on the way stays small."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        _, key, value, log_decay, _ = inputs
        (length, rows, heads, value_size), key_size = value.shape, key.shape[-1]
        state = log_decay.new_zeros(rows * heads, key_size, value_size)
        output, kept = value.new_empty(value.shape), []
        for start in range(0, length, SPAN):
            terms, inverse = _prepare([part[start : start + SPAN] for part in inputs])
            if any(context.needs_input_grad):
                kept += [state.clone(), inverse]
            states, updates = _scan(terms, inverse, state)
            chunks = (terms.queries @ states).add_(terms.query_scores @ updates)
            target = output[start : start + SPAN].flatten(1, 2)
            target.copy_(chunks.transpose(1, 2).flatten(0, 1)[: len(target)])
        context.save_for_backward(*inputs, *kept)
        return output

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        saved = context.saved_tensors
        inputs, states, inverses = saved[:5], saved[5::2], saved[6::2]
        of_state = torch.zeros_like(states[0])
        gradients = tuple(part.new_empty(part.shape) for part in inputs)
        for number in reversed(range(len(states))):
            span = slice(number * SPAN, (number + 1) * SPAN)
            parts = [part[span].detach().requires_grad_() for part in inputs]
            with torch.enable_grad():
                terms, inverse = _prepare(parts, inverses[number])
            of_outputs = _in_chunks(upstream[span], 1).flatten(1, 3)
            of_terms = _term_gradients(terms, inverse, states[number], of_outputs, of_state)
            found = torch.autograd.grad(terms, parts, of_terms)
            for gradient, of_part in zip(gradients, found, strict=True):
                gradient[span] = of_part
        return gradients
