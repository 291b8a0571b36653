"""Folds µP's multipliers into the weights, so that plain transformers computes the same."""

from collections.abc import Callable

from torch import Tensor

from launcher.families.description import Description
from launcher.families.mup import folded_factors
from launcher.families.tensors import Constant, Role, TensorSpec
from launcher.options.model import ModelOptions


def by_row(factors: list[float], values: Tensor) -> Tensor:
    return values.float().new_tensor(factors).view(-1, *[1] * (values.ndim - 1))


def without_multipliers(
    model: ModelOptions, description: Description, weights: Callable[[TensorSpec], Tensor]
) -> Callable[[TensorSpec], Tensor]:
    factors = folded_factors(model, description.base_tensors)

    def read(tensor: TensorSpec) -> Tensor:
        values = weights(tensor)
        if tensor.name not in factors:
            return values
        is_gain = tensor.role is Role.NORM and tensor.name.endswith(".weight")
        # A zero-centred norm's gain is 1 plus its weight.
        offset = int(is_gain and tensor.initialisation == Constant(0))
        return (values.float() + offset) * by_row(factors[tensor.name], values) - offset

    return read
