"""Where a layer's backward puts its weight's gradient: usually straight into `main_grad`.

`autograd.grad` and `backward(inputs=...)` run a backward for some of its inputs only, and
`needs_input_grad` does not tell which.
"""

import logging
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import get_gradient_edge

from launcher.engine.gradient_hooks import current_backward, last_backward_of, note_gradient
from launcher.errors import UserError

# Their recomputation ends in a whole backward pass.
KNOWN_MODULES = ("launcher.", "megatron.core.", "torch.utils.checkpoint")

log = logging.getLogger(__name__)


class _Request(Enum):
    NOTHING = auto()
    ADD = auto()
    RETURN = auto()


def _request_for(weight: Tensor) -> _Request:
    """What the running backward pass wants done with this weight's gradient."""
    if not weight.requires_grad:
        return _Request.NOTHING
    is_whole_backward = torch.autograd._is_checkpoint_valid()
    try:
        if is_whole_backward or torch._C._will_engine_execute_node(get_gradient_edge(weight).node):
            return _Request.ADD
    except RuntimeError:  # torch's answer for a weight among the inputs of autograd.grad
        return _Request.RETURN
    return _Request.NOTHING


def claim_main_grad(weight: Any) -> Tensor | None:
    """What to add to, if anything, for the output layer. It cannot return its gradient."""
    request = _request_for(weight)
    if request is _Request.RETURN:
        raise NotImplementedError(
            "autograd.grad cannot return the gradient of the output layer's weight. "
            "Use torch.autograd.backward, which adds it to the weight's main_grad."
        )
    return _noted_main_grad(weight) if request is _Request.ADD else None


def _noted_main_grad(weight: Any) -> Tensor:
    note_gradient(weight)
    return weight.main_grad


class WeightGradient:
    """For one use of a weight. Forward makes it, and backward adds to its `destination`."""

    def __init__(self, weight: Any) -> None:
        self.weight, self._recomputation = weight, _Recomputation.if_running(weight)
        self._to_return: Tensor | None = None

    def destination(self) -> Tensor | None:
        """An fp32 tensor of the weight's shape, or None if no gradient is wanted."""
        request, recomputation = _request_for(self.weight), self._recomputation
        if request is _Request.NOTHING:
            return None if recomputation is None else recomputation.hold_gradient()
        if recomputation is not None:
            recomputation.was_asked_for = True
        if request is _Request.ADD:
            return _noted_main_grad(self.weight)
        self._to_return = torch.zeros_like(self.weight, dtype=torch.float32)
        return self._to_return

    def finish(self) -> Tensor | None:
        """What autograd gets."""
        gradient, self._to_return = self._to_return, None
        return gradient


class _Recomputation:
    """A use of a weight in the backward of a user's autograd function.

    If no backward through it asks for the weight's gradient, that is taken for an oversight, and
    the gradient is added when the surrounding backward pass ends.
    """

    def __init__(self, weight: Any, function_name: str) -> None:
        self.weight, self.subject = weight, f"model.spec: the backward of {function_name}"
        self.surrounding_backward, self.was_asked_for = current_backward(), False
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
        weight, held, self.held = self.weight, self.held, []
        if weight.grad is not None:  # put there by the function, where Megatron does not look
            self._add(weight.grad)
            weight.grad = None
        if self.was_asked_for or not held:
            return
        if len(held) > 1:
            raise self._refusal("goes through our layers twice, and not for their weights")
        if last_backward_of(weight) >= self.surrounding_backward:
            _warn_once(
                f"{self.subject} runs our layers and asks only for their inputs' gradients. The "
                "weights train on that too. If it is a mere probe, move it to forward."
            )
        self._add(held[0])

    def _add(self, gradient: Tensor) -> None:
        if self.weight.reduces_during_backward:
            raise self._refusal(
                "does not return our weights' gradients, which parallel.overlap_grad_reduce needs"
            )
        self.weight.main_grad.add_(gradient)

    def _refusal(self, what_it_does: str) -> UserError:
        return UserError(
            f"{self.subject} {what_it_does}. Recompute with Megatron's tensor_parallel.checkpoint."
        )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
