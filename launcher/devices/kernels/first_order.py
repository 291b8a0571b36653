"""What every hand-written backward needs, because autograd records none of its steps."""

from collections.abc import Callable
from functools import wraps
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor

Gradients = TypeVar("Gradients")
Backward = Callable[[Any, Tensor], Any]


def in_memory(upstream: Tensor) -> Tensor:
    """Some of torch's derivatives give zeros that have no memory for a kernel to read."""
    if torch.compiler.is_compiling():
        return upstream
    return upstream.clone() if upstream.data_ptr() == 0 else upstream


def first_order(backward: Callable[[Any, Tensor], Gradients]) -> Callable[[Any, Tensor], Gradients]:
    """Refuses `create_graph=True`, under which the gradients would pass for constants.

    torch's `once_differentiable` lets that through when the upstream gradient is a constant.
    """

    @wraps(backward)
    def checked(context: Any, upstream: Tensor) -> Gradients:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise NotImplementedError(
                "This layer of the launcher has no second derivatives, but create_graph=True "
                f"reached {backward.__qualname__}. Build that part from torch's own operators."
            )
        return backward(context, in_memory(upstream))

    return checked


def higher_orders_by_formula(backward: Backward) -> Backward:
    """Under `create_graph=True`, differentiates `context.formula` in place of running `backward`.

    That is the forward pass in torch's operators. It takes the saved tensors, which must begin
    with the function's differentiable inputs, in their order.
    """

    @wraps(backward)
    def chosen(context: Any, upstream: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return backward(context, in_memory(upstream))
        # Views, or one input's gradient would include what reaches it through another.
        inputs = [each.view_as(each) for each in context.saved_tensors]
        wanted = list(compress(inputs, context.needs_input_grad))
        output = context.formula(*inputs)
        found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=True))
        return tuple(next(found) if is_needed else None for is_needed in context.needs_input_grad)

    return chosen
