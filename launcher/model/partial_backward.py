"""Whether a layer's backward should add to its weight's `main_grad`.

`autograd.grad` and `backward(inputs=...)` run a backward for some of its inputs only, and
`needs_input_grad` does not tell which.
"""

import logging
from functools import cache

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

# Their recomputation ends in a whole backward pass.
KNOWN_PACKAGES = ("launcher", "megatron", "torch")

log = logging.getLogger(__name__)


def users_recomputation() -> str | None:
    """The name of a user's autograd function, if its backward is running this forward pass."""
    function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
    if function is None or function.__module__.partition(".")[0] in KNOWN_PACKAGES:
        return None
    return str(function.__qualname__)


def is_gradient_wanted(weight: Tensor, recomputed_by: str | None = None) -> bool:
    """`recomputed_by` is what `users_recomputation` gave in forward."""
    is_whole_backward = torch.autograd._is_checkpoint_valid()
    if is_whole_backward or not weight.requires_grad:
        return weight.requires_grad
    try:
        is_asked_for = torch._C._will_engine_execute_node(get_gradient_edge(weight).node)
    except RuntimeError as error:  # torch's answer for a weight among the inputs of autograd.grad
        if recomputed_by is not None:
            return True
        raise NotImplementedError(
            "autograd.grad cannot return the gradient of a weight of the launcher's layers. "
            "Use torch.autograd.backward, which adds it to the weight's main_grad."
        ) from error
    if is_asked_for or recomputed_by is None:
        return is_asked_for
    # This may be the only backward pass that the weight gets.
    _warn_once(recomputed_by)
    return True


@cache
def _warn_once(function_name: str) -> None:
    log.warning(
        "model.spec: the backward of %s runs our layers again and asks only for their inputs' "
        "gradients. Linear layers and experts still train on it; routers, norms and biases do not. "
        "To recompute layers, use torch.utils.checkpoint or torch.autograd.backward.",
        function_name,
    )
