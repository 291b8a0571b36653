"""What an optimizer has to say: its formula for one element, and the numbers that go into it."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, final

from launcher.errors import ConfigError
from launcher.options.optimizer import OptimizerOptions, UpdateRule

if TYPE_CHECKING:
    from torch import Tensor

Options = TypeVar("Options", bound=OptimizerOptions)

# Where the first half of a MatrixAlgorithm leaves its result: in the gradient's own memory.
DIRECTION = "direction in the gradient's place"


class Step(NamedTuple):
    """The numbers of one update, for the parameters at hand."""

    # The schedule's rate, times their group's lr_scale.
    lr: float
    # 0 for parameters that are exempt.
    weight_decay: float
    # This update's number, from 1. A step that overflowed is not counted.
    number: int


class Algorithm(ABC, Generic[Options]):
    """An elementwise update. The kernels compile it, or run it over many tensors at once."""

    # The keys of `state`, if it was loaded for a rule.
    _rule_keys: tuple[str, ...] | None = None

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

    # The kernels call these three, which add the EMA that any optimizer may have.

    @final
    def kernel_keys(self) -> tuple[str, ...]:
        if self._rule_keys is None:
            return self.options.keys_with_ema(self.options.state_keys())
        return self._rule_keys

    @final
    def kernel_coefficients(self, step: Step) -> dict[str, float]:
        numbers = self.coefficients(step)
        if self.options.adds_ema:
            return {**numbers, "share_in_ema": 1 - self.options.ema_decay_in(step.number)}
        return numbers

    @final
    def kernel_update(
        self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], c: Any
    ) -> None:
        self.update(weight, grad, state, c)
        if "ema_params" in state and self.options.adds_ema:
            state["ema_params"].lerp_(weight, c.share_in_ema)


class MatrixAlgorithm(Algorithm[Options]):
    """An update in three parts, of which the middle one sees whole matrices.

    `direction` and `update` are elementwise, and the `grad` of `update` is what `transform` gave.
    """

    def direction(self, grad: Tensor, state: Mapping[str, Tensor], c: Any) -> Tensor:
        """What `transform` gets. It may change `state`, and `grad` is scratch."""
        return grad

    @abstractmethod
    def transform(self, matrices: Tensor, step: Step) -> Tensor:
        """From [count, rows, columns] to the same shape, each matrix by itself."""


class Direction(Algorithm):
    """A MatrixAlgorithm's `direction`, in the form that the kernels run."""

    def __init__(self, whole: MatrixAlgorithm) -> None:
        super().__init__(whole.options, whole.global_batch_size)
        self.whole = whole
        self._rule_keys = (*(key for key in whole.kernel_keys() if key != "ema_params"), DIRECTION)

    def coefficients(self, step: Step) -> dict[str, float]:
        return self.whole.coefficients(step)

    def update(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], c: Any) -> None:
        own_state = {key: values for key, values in state.items() if key != DIRECTION}
        state[DIRECTION].copy_(self.whole.direction(grad, own_state, c))

    @property
    def adds_decay_to_gradient(self) -> bool:
        return self.whole.adds_decay_to_gradient

    def trust_ratio(self, weight_norm: float, grad_norm: float, weight_decay: float) -> float:
        return self.whole.trust_ratio(weight_norm, grad_norm, weight_decay)


def load_algorithm(
    options: OptimizerOptions, global_batch_size: int, rule: UpdateRule | None = None
) -> Algorithm:
    """`rule` is one from `options.rule_with_ema`. Without it, `options.algorithm` is loaded."""
    path = options.algorithm if rule is None else rule.algorithm
    if global_batch_size < 1:
        raise ConfigError([f"global_batch_size: {global_batch_size} is below 1."])
    if problems := options.batch_problems(global_batch_size):
        raise ConfigError(problems)
    named = f"optimizer.name: {options.name} names the algorithm {path}"
    try:
        algorithm_class = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError([f"{named}, which can't be loaded: {error}"]) from error
    algorithm: Algorithm = algorithm_class(options, global_batch_size)
    if rule is not None:
        if (is_whole := isinstance(algorithm, MatrixAlgorithm)) != rule.whole_matrices:
            raise ConfigError([f"{named}, whose UpdateRule needs whole_matrices={is_whole}."])
        algorithm._rule_keys = rule.state_keys
    return algorithm
