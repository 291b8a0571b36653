"""Where a layer's backward puts its weight's gradient: usually straight into `main_grad`.

`autograd.grad` and `backward(inputs=...)` run a backward for some of its inputs only, and
`needs_input_grad` does not tell which.
"""

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge

from launcher.engine.gradient_hooks import current_backward, last_backward_of, note_gradient
from launcher.errors import UserError

# Their recomputation ends in a whole backward pass.
KNOWN_MODULES = ("launcher.", "megatron.core.", "torch.utils.checkpoint")


class _Request(Enum):
    NOTHING = auto()
    ADD = auto()
    RETURN = auto()


def _request_for(weight: Tensor) -> _Request:
    """What the running backward pass wants done with this weight's gradient."""
    if not weight.requires_grad:
        return _Request.NOTHING
    is_whole_backward, request = torch.autograd._is_checkpoint_valid(), _Request.ADD
    try:
        if not is_whole_backward and not torch._C._will_engine_execute_node(
            get_gradient_edge(weight).node
        ):
            return _Request.NOTHING
    except RuntimeError:  # torch's answer for a weight among the inputs of autograd.grad
        request = _Request.RETURN
    note_gradient(weight)
    return request


def should_add_gradient(weight: Tensor) -> bool:
    """For the output layer, which may take its gradient in forward and so cannot return it."""
    if (request := _request_for(weight)) is _Request.RETURN:
        raise NotImplementedError(
            "autograd.grad cannot return the gradient of the output layer's weight. "
            "Use torch.autograd.backward, which adds it to the weight's main_grad."
        )
    return request is _Request.ADD


class WeightGradient:
    """For one use of a weight. Forward makes it, and backward adds to its `destination`."""

    def __init__(self, weight: Any) -> None:
        self.weight, self._recomputation = weight, _Recomputation.if_running(weight)
        self._to_return: Tensor | None = None

    def destination(self) -> Tensor | None:
        """An fp32 tensor of the weight's shape, or None if no gradient is wanted."""
        request = _request_for(self.weight)
        if request is _Request.ADD:
            return self.weight.main_grad
        if request is _Request.RETURN:
            self._to_return = torch.zeros_like(self.weight, dtype=torch.float32)
            return self._to_return
        return None if self._recomputation is None else self._recomputation.hold_gradient()

    def finish(self) -> Tensor | None:
        """What autograd gets."""
        gradient, self._to_return = self._to_return, None
        return gradient


class _Recomputation:
    """A use of a weight in the backward of a user's autograd function.

    A gradient that is not asked for there may be a mere probe, or the only one that the weight
    gets. The end of the surrounding backward pass tells which.
    """

    def __init__(self, weight: Any, function_name: str) -> None:
        self.weight, self.function_name = weight, function_name
        self.surrounding_backward = current_backward()
        self.held: list[Tensor] = []
        Variable._execution_engine.queue_callback(self._settle)

    @classmethod
    def if_running(cls, weight: Tensor) -> "_Recomputation | None":
        function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
        if function is None or function.__module__.startswith(KNOWN_MODULES):
            return None
        trains = weight.requires_grad and torch.autograd._is_checkpoint_valid()
        return cls(weight, function.__qualname__) if trains else None

    def hold_gradient(self) -> Tensor:
        self.held.append(torch.zeros_like(self.weight, dtype=torch.float32))
        return self.held[-1]

    def _settle(self) -> None:
        held, self.held = self.held, []
        if not held or last_backward_of(self.weight) >= self.surrounding_backward:
            return
        if len(held) > 1:
            raise self._refusal("more than once")
        if self.weight.reduces_during_backward:
            raise self._refusal("too late for parallel.overlap_grad_reduce")
        self.weight.main_grad.add_(held[0])
        self.weight.has_had_gradient = True

    def _refusal(self, how: str) -> UserError:
        return UserError(
            f"model.spec: the backward of {self.function_name} runs our layers again and asks only "
            f"for their inputs' gradients, {how}. Recompute with Megatron's "
            "tensor_parallel.checkpoint."
        )
