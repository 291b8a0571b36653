"""Parameters that lie end to end in one tensor, as grouped matmuls need a rank's experts.

Autograd and Megatron's buffers see the stack. The parameter table, and so the optimizer and
checkpoints, see its parts.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def is_placeholder(parameter: Tensor) -> bool:
    """Whether it has a shape, but the memory of only one value."""
    return getattr(parameter, "is_placeholder", False)


def stack_of(parts: Sequence[Any]) -> nn.Parameter:
    if is_placeholder(parts[0]):
        values = parts[0].data.expand(len(parts), *parts[0].shape)
    else:
        values = torch.stack([part.data for part in parts])
    stack = nn.Parameter(values, parts[0].requires_grad)
    # With Megatron's marks, which say over which ranks a gradient is summed.
    vars(stack).update(vars(parts[0]), parts=tuple(parts))
    point_parts_at(stack)
    return stack


def parts_of(parameter: Tensor) -> tuple[Any, ...]:
    """Nothing, unless it is a stack."""
    return getattr(parameter, "parts", ())


def point_parts_at(stack: Any) -> None:
    """Needed again once Megatron has moved the stack and its gradient into its buffers."""
    for index, part in enumerate(parts_of(stack)):
        part.data = stack.data[index]
        if hasattr(stack, "main_grad"):
            part.main_grad = stack.main_grad[index]


def ranges_by_part(parameter: Tensor, start: int, end: int) -> Iterator[tuple[Tensor, int, int]]:
    """A flat range of a parameter, or of a stack as ranges of its parts."""
    for index, part in enumerate(parts_of(parameter) or (parameter,)):
        size = part.numel()
        own_start, own_end = max(start - index * size, 0), min(end - index * size, size)
        if own_start < own_end:
            yield part, own_start, own_end
