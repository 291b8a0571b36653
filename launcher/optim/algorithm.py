"""What an optimizer has to say: its formula for one element, and the numbers that go into it."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from launcher.errors import ConfigError
from launcher.options.optimizer import OptimizerOptions

if TYPE_CHECKING:
    from torch import Tensor

Options = TypeVar("Options", bound=OptimizerOptions)


class Step(NamedTuple):
    lr: float
    # 0 for parameters that are exempt.
    weight_decay: float
    # This update's number, from 1.
    number: int


class Algorithm(ABC, Generic[Options]):
    """An elementwise update. The kernels compile it, or run it over many tensors at once."""

    def __init__(self, options: Options, global_batch_size: int) -> None:
        self.options = options
        self.global_batch_size = global_batch_size

    @abstractmethod
    def coefficients(self, step: Step) -> dict[str, float]:
        """The numbers that `update` reads from `c`. The keys are the same in every step."""

    @abstractmethod
    def update(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], c: Any) -> None:
        """Change `weight` and `state` in place. `grad` is unscaled and clipped, and is scratch."""

    def initial_state(self, key: str, state: Tensor, weight: Tensor) -> None:
        """Fill `state`, which starts as zeros."""
        if key == "ema_params":
            state.copy_(weight)

    @property
    def adds_decay_to_gradient(self) -> bool:
        """If so, `update` gets `grad + weight_decay * weight`."""
        return False

    def trust_ratio(self, weight_norm: float, grad_norm: float, weight_decay: float) -> float:
        """Multiplies the gradient of a parameter for which `options.is_layer_adapted`."""
        return 1.0


def load_algorithm(options: OptimizerOptions, global_batch_size: int) -> Algorithm:
    if global_batch_size < 1:
        raise ConfigError([f"global_batch_size: {global_batch_size} is below 1."])
    if problems := options.batch_problems(global_batch_size):
        raise ConfigError(problems)
    try:
        algorithm_class = pkgutil.resolve_name(options.algorithm)
    except (ImportError, AttributeError, ValueError) as error:
        problem = f"{options.name} names the algorithm {options.algorithm}, which can't be loaded"
        raise ConfigError([f"optimizer.name: {problem}: {error}"]) from error
    return algorithm_class(options, global_batch_size)
