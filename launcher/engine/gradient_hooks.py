"""Hooks around Megatron's own, which adds a parameter's gradient to `main_grad` and reduces it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

# torch numbers backward passes as they start, and gives this outside of one.
NO_BACKWARD = -1


def current_backward() -> int:
    return torch._C._current_graph_task_id()


def last_backward_of(parameter: Any) -> int:
    """The latest backward pass that gave it a gradient."""
    return getattr(parameter, "last_backward", NO_BACKWARD)


def note_gradient(parameter: Any) -> None:
    parameter.last_backward = max(last_backward_of(parameter), current_backward())


def watch_gradient(parameter: Any, reduces_during_backward: bool) -> Node:
    """Call it after Megatron has added its hook. These last for as long as the result does."""
    parameter.reduces_during_backward = reduces_during_backward
    has_stand_in = False

    def before(gradients: tuple[Tensor | None, ...]) -> None:
        nonlocal has_stand_in
        if gradients[0] is not None or parameter.grad is not None:
            note_gradient(parameter)
        elif reduces_during_backward:
            # Our layers have added theirs, but Megatron insists on one before it reduces.
            is_added_anyway = getattr(parameter, "zero_out_wgrad", False)
            parameter.grad = (torch.zeros_like if is_added_anyway else torch.empty_like)(parameter)
            parameter.grad_added_to_main_grad = has_stand_in = True

    def after(*unused: Any) -> None:
        nonlocal has_stand_in
        if has_stand_in:
            parameter.grad_added_to_main_grad = has_stand_in = False

    accumulator = get_gradient_edge(parameter).node
    accumulator.register_prehook(before)
    if reduces_during_backward:
        accumulator.register_hook(after)
    return accumulator
