"""What every hand-written backward needs, because autograd records none of its steps."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

Gradients = TypeVar("Gradients")


def first_order(backward: Callable[[Any, Tensor], Gradients]) -> Callable[[Any, Tensor], Gradients]:
    """Refuses `create_graph=True`, under which the gradients would pass for constants.

    torch's `once_differentiable` lets that through when the upstream gradient is a constant.
    """

    @wraps(backward)
    def checked(context: Any, upstream: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "The launcher's layers have no second derivatives, but create_graph=True "
                f"reached {backward.__qualname__}. Build that part from torch's own operators."
            )
        # Some of torch's derivatives give zeros that have no memory for a kernel to read.
        return backward(context, upstream.clone() if upstream._is_zerotensor() else upstream)

    return checked
