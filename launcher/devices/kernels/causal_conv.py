"""The delta net's short convolution: causal, one filter for each channel, and then SiLU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from launcher.devices.kernels.first_order import first_order
from launcher.devices.kernels.portable import Segments


def causal_conv_silu(values: Tensor, weight: Tensor, segments: Segments | None) -> Tensor:
    """`values` are [position, row, ...], with all channels after the row. No sample sees another.

    `weight` is [channel, 1, width], as in torch's Conv1d.
    """
    lengths = (len(values),) if segments is None else segments.lengths
    return _CausalConv.apply(values, weight, lengths)


def _spaced(values: Tensor, lengths: Sequence[int], gap: int, is_gap_first: bool) -> Tensor:
    """The samples with so many zeros between them, and at one end."""
    zeros = values.new_zeros(gap, *values.shape[1:])
    pairs = ((zeros, each) if is_gap_first else (each, zeros) for each in values.split(lengths))
    return torch.cat([part for pair in pairs for part in pair]).flatten(2)


def _unspaced(values: Tensor, lengths: Sequence[int], gap: int) -> Tensor:
    sizes = [size for length in lengths for size in (gap, length)][1:]
    return values if len(lengths) == 1 else torch.cat(values.split(sizes)[::2])


def _convolve(values: Tensor, weight: Tensor) -> Tensor:
    # As an image with its channels last, which needs no transposed copy.
    image = values[None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[..., None], groups=len(weight))[0].permute(1, 2, 0)


class _CausalConv(torch.autograd.Function):
    """Keeps only its input. On CPU, torch's own backward takes many times as long as forward."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, lengths: Sequence[int]) -> Tensor:
        context.save_for_backward(values, weight)
        context.lengths, gap = lengths, weight.shape[-1] - 1
        mixed = _convolve(_spaced(values, lengths, gap, is_gap_first=True), weight)
        return functional.silu(_unspaced(mixed, lengths, gap)).reshape(values.shape)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (values, weight), lengths = context.saved_tensors, context.lengths
        gap = weight.shape[-1] - 1
        spaced = _spaced(values, lengths, gap, is_gap_first=True)
        mixed = _convolve(spaced, weight)
        of_spaced = _spaced(upstream, lengths, gap, is_gap_first=False)
        of_mixed = of_spaced[: len(mixed)]
        of_mixed.copy_(torch.ops.aten.silu_backward(of_mixed, mixed))
        of_values = _unspaced(_convolve(of_spaced, weight.flip(-1)), lengths, gap)
        of_weight = None
        if context.needs_input_grad[1]:
            shifted = (spaced[tap : tap + len(mixed)] for tap in range(gap + 1))
            taps = [torch.mul(each, of_mixed, out=mixed).sum((0, 1)) for each in shifted]
            of_weight = torch.stack(taps, dim=-1)[:, None]
        return of_values.reshape(values.shape), of_weight, None
