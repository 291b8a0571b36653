"""Inputs for the layers' kernels, with the widths of an 8B model.

At reduced size there are fewer rows, and the long rows of attention have fewer heads.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels.blocked_attention import Scoring
from launcher.devices.kernels.portable import Segments

HIDDEN, INNER, VOCABULARY = 4096, 14336, 128256
HEADS, GROUPS, HEAD_SIZE = 32, 8, 128
# Of queries and keys in DeepSeek's latent attention.
LATENT_SIZE = 192


class Fp32(NamedTuple):
    """An argument that is fp32 in every precision."""

    values: Tensor


# A description, and the arguments, on the host.
Cases = Iterator[tuple[str, list[Any]]]


def _random(*shape: int, scale: float = 1.0) -> Tensor:
    """Values that both 16-bit types hold exactly, so that one reference serves all three."""
    return torch.randn(shape).mul_(scale).bfloat16().half().float()


def _differentiable(*shape: int) -> Tensor:
    return _random(*shape).requires_grad_()


def _product(is_full: bool) -> Cases:
    tokens, outputs = (4096, 6144) if is_full else (104, 1032)
    weight, size = _random(outputs, HIDDEN, scale=0.02), f"{tokens} x {HIDDEN} x {outputs}"
    yield size, [_random(tokens, HIDDEN), weight.t()]
    yield f"{size}, backward", [_random(tokens, outputs), weight]


def _add_product(is_full: bool) -> Cases:
    tokens, outputs = (4096, 6144) if is_full else (104, 1032)
    factors = [_random(tokens, outputs).t(), _random(tokens, HIDDEN)]
    total = Fp32(_random(outputs, HIDDEN, scale=tokens**0.5))
    yield f"{outputs} x {tokens} x {HIDDEN}", [total, *factors]


def _groups(is_full: bool) -> Iterator[tuple[str, Tensor, int, int, int]]:
    """Each case's ends, tokens, inputs and outputs."""
    counts = [0, 1, 1029, 0, *range(200, 260), 0] if is_full else [0, 1, 67, 0, 30, 0]
    ends, wide = torch.tensor(counts).cumsum(0, dtype=torch.int32), (2048, 1536)
    shapes = {"weights": wide if is_full else (256, 200), "adapters": (256, 3), "biases": (1, 256)}
    for name, (inputs, outputs) in shapes.items():
        text = f"{len(counts)} experts' {name} of {inputs} x {outputs}"
        yield text, ends, sum(counts), inputs, outputs


def _grouped_product(is_full: bool) -> Cases:
    for text, ends, tokens, inputs, outputs in _groups(is_full):
        weights = _random(len(ends), outputs, inputs, scale=0.02)
        yield text, [_random(tokens, inputs), weights.mT, ends]
        yield f"{text}, backward", [_random(tokens, outputs), weights, ends]


def _add_grouped_product(is_full: bool) -> Cases:
    for text, ends, tokens, inputs, outputs in _groups(is_full):
        factors = [_random(tokens, width) for width in (outputs, inputs)]
        yield text, [Fp32(_random(len(ends), outputs, inputs, scale=8)), *factors, ends]


def _sum_of_rows(is_full: bool) -> Cases:
    tokens = 2048 if is_full else 24
    places = torch.randperm(8 * tokens).view(tokens, 8)
    yield f"{tokens} tokens, 8 experts each", [_random(8 * tokens, HIDDEN), places]


def _rms_norm(is_full: bool) -> Cases:
    tokens = 4096 if is_full else 160
    for name, shape in (("hidden", (HIDDEN,)), ("heads", (HEADS, HEAD_SIZE))):
        arguments = [_differentiable(tokens, 2, *shape), _differentiable(shape[-1]), 1e-5]
        yield f"{tokens} x 2 x {' x '.join(map(str, shape))} ({name})", arguments


def _gated(is_full: bool, settings: tuple[float, ...] = ()) -> Cases:
    tokens = 1024 if is_full else 40
    yield f"{tokens} x 2 x {2 * INNER}", [_differentiable(tokens, 2, 2 * INNER), *settings]


def _rotate(is_full: bool) -> Cases:
    for tokens, rows, heads in [(4096, 2, HEADS)] if is_full else [(64, 2, HEADS), (4096, 1, 2)]:
        frequencies = 500_000.0 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.arange(tokens * rows).view(tokens, rows, 1, 1) * frequencies
        values = _differentiable(tokens, rows, heads, HEAD_SIZE)
        yield _heads_text(tokens, heads), [values, Fp32(angles.cos()), Fp32(angles.sin())]


def _softmax_loss(is_full: bool) -> Cases:
    tokens = 1024 if is_full else 32
    labels = torch.linspace(0, VOCABULARY - 1, tokens).long()
    # Spread wide, so that some probabilities are large enough to show in the gradient.
    arguments = [_random(tokens, VOCABULARY, scale=4), labels, Fp32(torch.rand(tokens) + 0.5)]
    yield f"{tokens} tokens, vocabulary {VOCABULARY}", arguments


def _split_loss(is_full: bool, is_gradient: bool = False) -> Cases:
    tokens = 1024 if is_full else 32
    logits = _random(tokens, VOCABULARY // 2, scale=4)
    of_rows = [Fp32(logits.amax(1) + 1), Fp32(torch.rand(tokens) + 0.5)] if is_gradient else []
    yield f"{tokens} tokens, half of a vocabulary of {VOCABULARY}", [logits, *of_rows]


def _gated_delta_rule(is_full: bool) -> Cases:
    starts, tokens = ([0, 701, 702], 1024) if is_full else ([0, 530, 531], 568)
    keys, size = (16, HEAD_SIZE) if is_full else (2, 32)
    heads = [_differentiable(tokens, 1, count, size) for count in (keys, keys, 2 * keys)]
    log_decay = (_random(tokens, 1, 2 * keys).abs() / -32).requires_grad_()
    beta = _random(tokens, 1, 2 * keys).sigmoid().bfloat16().float().requires_grad_()
    text = f"{len(starts)} samples in {tokens} tokens, {2 * keys} heads of {size}"
    yield text, [*heads, Fp32(log_decay), beta, torch.tensor([*starts, tokens], dtype=torch.int32)]


def _heads_text(tokens: object, heads: int) -> str:
    return f"{tokens} tokens, {heads} heads of {HEAD_SIZE}"


def _heads(queries: int, keys: int, rows: int, heads: int) -> list[Tensor]:
    groups = max(1, heads * GROUPS // HEADS)
    sizes = ((queries, heads), (keys, groups), (keys, groups))
    return [_differentiable(length, rows, count, HEAD_SIZE) for length, count in sizes]


def _attention(is_full: bool) -> Cases:
    # The last case is a context rank's, whose queries see all the keys before them.
    full = [(2048, 2048, 1, HEADS), (8192, 8192, 1, 4), (1024, 8192, 2, 8)]
    reduced = [(72, 72, 2, HEADS), (2112, 2112, 1, 2), (160, 4096, 1, 2)]
    for queries, keys, rows, heads in full if is_full else reduced:
        text = _heads_text(keys if queries == keys else f"the last {queries} of {keys}", heads)
        yield text, [*_heads(queries, keys, rows, heads), HEAD_SIZE**-0.5, 0.0]
    tokens, heads = (2048, 16) if is_full else (520, 1)
    latent = [
        _differentiable(tokens, 1, heads, size) for size in (LATENT_SIZE, LATENT_SIZE, HEAD_SIZE)
    ]
    yield f"{_heads_text(tokens, heads)}, keys of {LATENT_SIZE}", [*latent, LATENT_SIZE**-0.5, 0.0]


def _packed_attention(is_full: bool) -> Cases:
    full = [((2501, 1, 700, 37, 857), HEADS), ((4099, *[93] * 44, 1), 4)]
    reduced = [((70, 1, 57), HEADS), ((1101, 1, *[93] * 13, 249), 2)]
    for lengths, heads in full if is_full else reduced:
        tokens, segments = sum(lengths), Segments(lengths, torch.device("cpu"))
        text = f"{len(lengths)} samples in {_heads_text(tokens, heads)}"
        yield text, [*_heads(tokens, tokens, 1, heads), segments, HEAD_SIZE**-0.5, 0.0]


def _variant_attention(
    is_full: bool, soft_cap: float | None = None, has_sinks: bool = False
) -> Cases:
    tokens, heads, window = (4096, 8, 1024) if is_full else (520, 2, 128)
    packed = Segments((tokens - 131, 1, 130), torch.device("cpu"))
    cases = [
        (f"{tokens}", tokens, window, None),
        (f"the last {tokens // 2} of {tokens}", tokens // 2, window, None),
        # Without a cap or sinks, that would be plain attention.
        (f"3 samples in {tokens}", tokens, None if soft_cap or has_sinks else window, packed),
    ]
    for length_text, queries, own_window, segments in cases:
        # Large enough to take a good share of the softmax.
        sinks = _random(heads).add_(5).bfloat16().float().requires_grad_() if has_sinks else None
        scoring = Scoring(HEAD_SIZE**-0.5, window=own_window, soft_cap=soft_cap)
        text = _heads_text(length_text, heads) + (f", window {window}" if own_window else "")
        yield text, [*_heads(queries, tokens, 1, heads), sinks, scoring, segments]


CASES: dict[str, Callable[[bool], Cases]] = {
    "matmul": _product,
    "add_matmul": _add_product,
    "grouped_matmul": _grouped_product,
    "add_grouped_matmul": _add_grouped_product,
    "sum_of_rows": _sum_of_rows,
    "rms_norm": _rms_norm,
    "swiglu": _gated,
    "geglu": _gated,
    # A limit that many of the values pass.
    "clamped_swiglu": partial(_gated, settings=(1.5,)),
    "rotate": _rotate,
    "softmax_loss_": _softmax_loss,
    "softmax_statistics": _split_loss,
    "softmax_gradient_": partial(_split_loss, is_gradient=True),
    "gated_delta_rule": _gated_delta_rule,
    "attention": _attention,
    "packed_attention": _packed_attention,
    "window_attention": _variant_attention,
    "capped_attention": partial(_variant_attention, soft_cap=2.0),
    "sink_attention": partial(_variant_attention, has_sinks=True),
}
