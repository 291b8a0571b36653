"""Causal attention from matmuls, one block of queries at a time.

It expresses every variant, on any device. It keeps only its inputs: backward computes each block's
scores again. A block meets only the keys that it sees, so the cost is in proportion to a window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import first_order

aten = torch.ops.aten

# A block should stay in a processor's cache, and should keep an accelerator busy.
QUERIES_ON_CPU, SCORES_FOR_A_THREAD = 128, 1 << 19
QUERIES_ON_ACCELERATORS, SCORES_ON_ACCELERATORS = 256, 1 << 26


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become weights."""

    scale: float
    dropout: float = 0.0
    # A query sees itself and the `window - 1` keys before it.
    window: int | None = None
    # A scaled score becomes soft_cap * tanh(score / soft_cap).
    soft_cap: float | None = None


class FusedSoftmax(NamedTuple):
    """For 16-bit blocks without sinks, a soft cap or dropout."""

    # From a block's scaled queries and keys, a group's heads and the window to its weights.
    forward: Callable[[Tensor, Tensor, int, int], Tensor]
    # From the weights' gradient and the weights to the scores' gradient.
    backward: Callable[[Tensor, Tensor], Tensor]


class Method(NamedTuple):
    """How a device computes the blocks."""

    queries: int
    # A block takes as many groups of heads as fit in this many scores, and at least one.
    scores: int
    # Scores and softmax are always fp32. The other matmuls may be of the inputs' 16-bit type.
    multiplies_in_16_bits: bool = False
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.bmm
    softmax: FusedSoftmax | None = None


def usual_method(device: torch.device) -> Method:
    if device.type == "cpu":
        return Method(QUERIES_ON_CPU, SCORES_FOR_A_THREAD * torch.get_num_threads())
    return Method(QUERIES_ON_ACCELERATORS, SCORES_ON_ACCELERATORS, multiplies_in_16_bits=True)


def blocked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scoring: Scoring,
    method: Method | None = None,
) -> Tensor:
    """With fewer queries than keys, the queries are the last positions."""
    method = method or usual_method(query.device)
    if _draws_as_torch(query, scoring):
        if (repeats := query.shape[2] // key.shape[2]) > 1:
            key, value = (part.repeat_interleave(repeats, dim=2) for part in (key, value))
        queries = max(1, method.scores // len(key))
        # Several heads share a block only if it holds all their queries.
        method = method._replace(queries=queries, scores=method.scores * (queries >= len(query)))
    return _BlockedAttention.apply(query, key, value, sinks, scoring, method)


def chosen_attention(
    scoring: Scoring, chosen: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """A query sees only the keys that `chosen` numbers, as [query, row, count]."""
    method = usual_method(query.device)
    return _BlockedAttention.apply(query, key, value, None, scoring, method, chosen)


@torch.no_grad()
def chosen_weights(
    scoring: Scoring, chosen: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """The weight that `chosen_attention` gives each of `chosen`, as a sum over the heads."""
    return _Blocks(query, key, value, None, scoring, usual_method(query.device), chosen).of_chosen()


def blocked_output(*arguments: Any) -> Tensor:
    """`blocked_attention` without dropout, for a caller that does its own differentiating."""
    return _Blocks(*arguments, usual_method(arguments[0].device)).output()  # type: ignore[call-arg]


def blocked_gradients(upstream: Tensor, *arguments: Any) -> tuple[Any, ...]:
    return _Blocks(*arguments, usual_method(upstream.device)).gradients(upstream)  # type: ignore[call-arg]


def _draws_as_torch(query: Tensor, scoring: Scoring) -> bool:
    """Whether dropout must draw for one head after another, and for the hidden keys too.

    torch's CPU attention does, so a seed gives the losses that it gives there.
    """
    return bool(scoring.dropout) and query.device.type == "cpu" and scoring.window is None


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        blocks = _Blocks(*arguments)
        context.save_for_backward(*arguments[:4])
        context.settings = arguments[4:]
        context.random_state = random_state(blocks.device) if blocks.scoring.dropout else None
        return blocks.output()

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        blocks, state = _Blocks(*context.saved_tensors, *context.settings), context.random_state
        with nullcontext() if state is None else _drawing_again(state, blocks.device):
            return *blocks.gradients(upstream), *(None for _ in context.settings)


class _Cap(NamedTuple):
    """A soft cap as outer * function(inner * score) - shift. The shift is left to any sinks."""

    inner: float
    outer: float
    shift: float
    function_: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]


def _cap_for(query: Tensor, cap: float | None) -> _Cap | None:
    if cap is None:
        return None
    if query.device.type == "cpu" and query.element_size() == 2 and cap <= 1e3:
        # tanh(x) = 2 sigmoid(2x) - 1 is faster. Its error grows with the cap, to 1e-4 of a score.
        return _Cap(2 / cap, 2 * cap, cap, torch.sigmoid_, aten.sigmoid_backward.grad_input)
    return _Cap(1 / cap, cap, 0.0, torch.tanh_, aten.tanh_backward.grad_input)


class _Block(NamedTuple):
    """Tensors are [group, query and head of the group, ...], or [group, key, size]."""

    groups: slice
    positions: slice
    seen: slice
    queries: Tensor
    keys: Tensor
    values: Tensor
    # Before dropout. With sinks they sum to less than 1.
    weights: Tensor
    # What dropout multiplies the weights by.
    kept: Tensor | None
    # The output of the soft cap's function.
    capped: Tensor | None


class _Blocks:
    """One pass over the blocks of a call, forward or backward."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: Scoring,
        method: Method,
        chosen: Tensor | None = None,
    ) -> None:
        self.chosen = chosen
        self.query, self.key, self.value, self.sinks = query, key, value, sinks
        self.scoring, self.method, self.device = scoring, method, query.device
        self.rows, self.groups = key.shape[1:3]
        self.heads_in_group = query.shape[2] // self.groups
        self.wide = torch.promote_types(query.dtype, torch.float32)
        self.narrow = query.dtype if method.multiplies_in_16_bits else self.wide
        self.cap = _cap_for(query, scoring.soft_cap)
        self.fused = method.softmax
        self.most_queries = min(method.queries, len(query))
        corner = query.new_full((self.most_queries,) * 2, -torch.inf, dtype=self.wide)
        self.future, self.past = corner.triu(1)[:, None], corner.tril(-1)[:, None]

    def output(self) -> Tensor:
        output = self.query.new_empty(*self.query.shape[:3], self.value.shape[3])
        by_group = self._by_group(output)
        for block in self._each():
            place = by_group[block.groups, block.positions]
            place.copy_(self.method.matmul(self._dropped(block), block.values).view(place.shape))
        return output

    def of_chosen(self) -> Tensor:
        assert self.chosen is not None
        total = self.query.new_zeros(self.chosen.shape, dtype=self.wide)
        for block in self._each():
            by_query = block.weights.unflatten(1, (-1, self.heads_in_group)).sum(2)
            for row, own in self._rows_of(block.groups):
                chosen = self.chosen[block.positions, row].long()
                total[block.positions, row] += by_query[own].sum(0).gather(1, chosen)
        return total

    def _rows_of(self, groups: slice) -> Iterator[tuple[int, slice]]:
        """Each row that a block's groups are from, and which of them are."""
        for row in range(groups.start // self.groups, (groups.stop - 1) // self.groups + 1):
            first = row * self.groups - groups.start
            yield row, slice(max(first, 0), first + self.groups)

    def gradients(self, upstream: Tensor) -> tuple[Tensor | None, ...]:
        matmul, scale, groups = self.method.matmul, self.scoring.scale, self.rows * self.groups
        if self.cap:
            scale *= self.cap.inner * self.cap.outer
        of_query = self.query.new_empty(self.query.shape)
        upstream, of_query_by_group = self._by_group(upstream), self._by_group(of_query)
        # Position last, so that only the narrow factor of their matmuls is transposed.
        of_key, of_value = (
            part.new_zeros(groups, part.shape[3], len(part), dtype=self.wide)
            for part in (self.key, self.value)
        )
        of_sinks = of_key.new_zeros(groups, self.heads_in_group)
        for block in self._each():
            some = block.groups
            of_output = _dense(upstream[some, block.positions], self.narrow).flatten(1, 2)
            of_scores = self._of_scores(matmul(of_output, block.values.mT), block, of_sinks[some])
            of_value[some, :, block.seen].add_(matmul(of_output.mT, self._dropped(block)))
            of_key[some, :, block.seen].add_(matmul(block.queries.mT, of_scores), alpha=scale)
            place = of_query_by_group[some, block.positions]
            torch.mul(matmul(of_scores, block.keys).view(place.shape), scale, out=place)
        of_key, of_value = (
            part.permute(2, 0, 1).unflatten(1, (self.rows, -1)).to(self.key.dtype)
            for part in (of_key, of_value)
        )
        if self.sinks is None:
            return of_query, of_key, of_value, None
        return of_query, of_key, of_value, of_sinks.view(self.rows, -1).sum(0).to(self.sinks.dtype)

    def _of_scores(self, of_weights: Tensor, block: _Block, of_sinks: Tensor) -> Tensor:
        """The gradient of a block's scores. That of its sinks is added to `of_sinks`."""
        if self.fused:
            return self.fused.backward(of_weights, block.weights)
        gradient = of_weights.to(self.wide)
        if block.kept is not None:
            gradient.mul_(block.kept)
        aten._softmax_backward_data.out(gradient, block.weights, 2, self.wide, grad_input=gradient)
        if self.sinks is not None:
            # Raising a sink and all of its scores alike would change nothing.
            of_sinks.sub_(gradient.sum(2).unflatten(1, (-1, self.heads_in_group)).sum(1))
        if self.cap:
            self.cap.backward(gradient, block.capped, grad_input=gradient)
        return gradient.to(self.narrow)

    def _by_group(self, heads: Tensor) -> Tensor:
        """[position, row, head, size] as [group of any row, position, head of the group, size]."""
        return heads.unflatten(2, (self.groups, -1)).flatten(1, 2).transpose(0, 1)

    def _each(self) -> Iterator[_Block]:
        scoring, earlier = self.scoring, len(self.key) - len(self.query)
        window = scoring.window or len(self.key)
        factor = scoring.scale * (self.cap.inner if self.cap else 1)
        most_keys = min(len(self.key), window + self.most_queries)
        most_groups = self.method.scores // (self.most_queries * self.heads_in_group * most_keys)
        all_queries, all_keys, all_values = map(self._by_group, (self.query, self.key, self.value))
        sinks = self.sinks
        if sinks is not None:
            sinks = sinks.to(self.wide).view(self.groups, 1, -1, 1).repeat(self.rows, 1, 1, 1)
            sinks += self.cap.shift if self.cap else 0
        order = list(_slices(len(self.query), self.most_queries))
        if not _draws_as_torch(self.query, scoring):
            # The largest block first, so that each later one fits in the memory that it frees.
            order.reverse()
        for some in _slices(self.rows * self.groups, max(1, most_groups)):
            keys, values = (
                _dense(part[some, :, 0], self.narrow) for part in (all_keys, all_values)
            )
            wide_keys = keys.to(self.wide)
            for positions in order:
                oldest = earlier + positions.start + 1 - window
                seen = slice(max(0, oldest), earlier + positions.stop)
                queries = _dense(all_queries[some, positions], self.narrow).flatten(1, 2)
                wide = queries.to(self.wide) * factor, wide_keys[:, seen]
                if self.fused:
                    scores, capped = self.fused.forward(*wide, self.heads_in_group, window), None
                else:
                    own_sinks = None if sinks is None else sinks[some]
                    cut_off = seen.start - oldest
                    scores, capped = self._weights(*wide, own_sinks, some, positions, cut_off)
                factors = queries, keys[:, seen], values[:, seen]
                yield _Block(some, positions, seen, *factors, scores, self._draw(scores), capped)

    def _weights(
        self,
        queries: Tensor,
        keys: Tensor,
        sinks: Tensor | None,
        groups: slice,
        positions: slice,
        keys_cut_off: int,
    ) -> tuple[Tensor, Tensor | None]:
        """With the output of any soft cap's function."""
        scores, capped = self.method.matmul(queries, keys.mT), None
        if self.cap:
            capped = self.cap.function_(scores)
            scores = capped * self.cap.outer
        by_query = scores.unflatten(1, (-1, self.heads_in_group))
        self._hide_(by_query, keys_cut_off)
        if self.chosen is not None:
            for row, own in self._rows_of(groups):
                hidden = torch.full_like(by_query[0, :, 0], -torch.inf)
                by_query[own] += hidden.scatter_(1, self.chosen[positions, row].long(), 0)[:, None]
        _softmax_(by_query, sinks)
        return scores, capped

    def _hide_(self, scores: Tensor, keys_cut_off: int) -> None:
        """`keys_cut_off` of the first query's window lie before the sequence's start."""
        count = scores.shape[1]
        scores[..., -count:].add_(self.future[:count, :, :count])
        if keys_cut_off < count - 1:
            scores[..., : count - keys_cut_off].add_(self.past[:count, :, keys_cut_off:count])

    def _draw(self, weights: Tensor) -> Tensor | None:
        if not self.scoring.dropout:
            return None
        share, seen = 1 - self.scoring.dropout, weights.shape[2]
        drawn = len(self.key) if _draws_as_torch(self.query, self.scoring) else seen
        return weights.new_empty(*weights.shape[:2], drawn).bernoulli_(share)[..., :seen] / share

    def _dropped(self, block: _Block) -> Tensor:
        return (block.weights if block.kept is None else block.weights * block.kept).to(self.narrow)


def _slices(total: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _softmax_(scores: Tensor, sinks: Tensor | None) -> None:
    if sinks is None:
        torch.softmax(scores, -1, out=scores)
        return
    largest = scores.amax(-1, keepdim=True)
    torch.softmax(scores, -1, out=scores)
    # The largest weight is exp(largest - log_sum), which saves a second pass of exponentials.
    log_sum = largest - scores.amax(-1, keepdim=True).log_()
    scores.mul_((log_sum - sinks).sigmoid_())


def random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


@contextmanager
def _drawing_again(state: Tensor, device: torch.device) -> Iterator[None]:
    set_state: Callable[[Tensor], None] = torch.set_rng_state
    if device.type != "cpu":
        set_state = partial(torch.get_device_module(device).set_rng_state, device=device)
    before = random_state(device)
    set_state(state)
    try:
        yield
    finally:
        set_state(before)
