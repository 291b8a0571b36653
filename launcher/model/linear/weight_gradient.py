"""Where a layer's backward puts its weight's gradient.

A whole backward pass adds it straight to `main_grad`, which saves a tensor of the weight's size
and a pass over it. `autograd.grad` and `backward(inputs=...)` want only some gradients, so they
get it returned, as from any of torch's operators.

To tell the two apart, each use of a weight has a witness: an empty leaf that no caller can name,
so that only a whole pass reaches it. Autograd serves a leaf as soon as its gradient is there, and
so before the layer. If it ever came later, the gradient would be returned: slower, but as right.
"""

from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import first_order
from launcher.engine.gradient_hooks import phase, record_of


def main_grad_of(weight: Any) -> Tensor | None:
    """For a caller that is about to add to it. None if the weight is frozen."""
    if not weight.requires_grad:
        return None
    record_of(weight).was_reached = True
    return weight.main_grad


def use_of(weight: Any) -> "WeightUse":
    return _TracedUse(weight) if torch.compiler.is_compiling() else WeightUse(weight)


class WeightUse:
    """One use of a weight in an autograd function, whose backward adds to `destination()`."""

    def __init__(self, weight: Any) -> None:
        self.weight, self.is_whole_pass = weight, False
        self._awaits_request = phase.is_backward
        self._to_return: Tensor | None = None

    def apply(self, function: Any, *arguments: Any) -> Tensor:
        """Calls `function.apply(edge, self, *arguments)`. `edge` is the weight, to autograd."""
        edge = self.weight
        if not (edge.requires_grad and torch.is_grad_enabled()):
            return function.apply(edge, self, *arguments)
        if self._awaits_request:
            edge = edge.view_as(edge)
            edge.register_hook(self._note_request)
        return self.witnessed(function.apply(edge, self, *arguments))

    def witnessed(self, output: Tensor) -> Tensor:
        """`is_whole_pass` is right while the function that made `output` runs its backward."""
        witness = output.new_empty(0, requires_grad=True)
        witness.register_hook(self._note_whole_pass)
        return _Witnessed.apply(output, witness, self)

    def destination(self) -> Tensor | None:
        """An fp32 tensor of the weight's shape, or None if the weight is frozen."""
        if self.is_whole_pass or not self.weight.requires_grad:
            return main_grad_of(self.weight)
        if self._awaits_request:
            record_of(self.weight).passed_over.add(self)
        self._to_return = torch.zeros_like(self.weight, dtype=torch.float32)
        return self._to_return

    def finish(self) -> Tensor | None:
        """The gradient of `edge`."""
        gradient, self._to_return = self._to_return, None
        return gradient

    def _note_whole_pass(self, unused: Tensor) -> None:
        self.is_whole_pass = True

    def _note_request(self, unused: Tensor | None) -> None:
        self._awaits_request = False
        record_of(self.weight).passed_over.discard(self)


class _TracedUse(WeightUse):
    """In a compiled layer, which refuses any backward pass that is not whole."""

    def __init__(self, weight: Any) -> None:
        self.weight = weight
        self.total = weight.main_grad if weight.requires_grad else None

    def apply(self, function: Any, *arguments: Any) -> Tensor:
        return function.apply(self.weight, self, *arguments)

    def destination(self) -> Tensor | None:
        return self.total

    def finish(self) -> None:
        return None


def accumulating(parameter: Any) -> Tensor:
    """For any other parameter. A compiled layer adds to `main_grad` where it sums the gradient."""
    if torch.compiler.is_compiling() and parameter.requires_grad and torch.is_grad_enabled():
        return _Accumulating.apply(parameter, parameter.main_grad)
    return parameter


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, total: Tensor) -> Tensor:
        context.total = total
        return parameter.view_as(parameter)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[None, None]:
        context.total.add_(upstream)
        return None, None


class _Witnessed(torch.autograd.Function):
    """The identity, which also hands the witness a gradient."""

    @staticmethod
    def forward(context: Any, output: Tensor, witness: Tensor, use: WeightUse) -> Tensor:
        context.use = use
        # Not a view, which Megatron could not change in place.
        return output.detach()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        context.use.is_whole_pass = False
        return upstream, upstream.new_empty(0), None
