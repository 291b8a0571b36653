"""What the options of optimizers share, and `register_optimizer`, which offers one by `name`."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
)

from pydantic import Field, ValidationError, WrapValidator, model_validator

from launcher.options.base import (
    BelowOne,
    Fraction,
    Items,
    NamePattern,
    NonNegative,
    Positive,
    Section,
)
from launcher.options.choices import Choices
from launcher.options.traits import FREE_ON_RESUME, AlwaysFilled, IfAbsent, InRun

Weights = Literal["new", "pretrained", "lora"]


def _one_message_for_a_bad_rate(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"{value!r} is not a rate. Give a number from 0, or auto") from None


# Like `Filled`: the input may say auto, and a Config holds the number.
if TYPE_CHECKING:
    Rate = float
else:
    Rate = Annotated[
        Literal["auto"] | NonNegative,
        WrapValidator(_one_message_for_a_bad_rate),
        AlwaysFilled(placeholder="auto"),
    ]
AUTO: Any = "auto"
Betas = Annotated[Items[BelowOne], Field(min_length=2, max_length=2)]
DECAY = "Weight decay, which is multiplied by the step's learning rate."
DECAY_OF_VECTORS = "false exempts every tensor of at most one dimension from decay."


class ParameterGroup(Section):
    """Parameters that get a rate or a decay of their own."""

    match: NamePattern = Field(description="Regular expression, searched for in each name.")
    lr_scale: NonNegative = Field(1.0, description="Multiplies the rate of these parameters.")
    weight_decay: NonNegative | None = Field(
        None,
        description="Their weight decay, even if they are otherwise exempt. null: the optimizer's.",
    )
    final_lr: NonNegative | None = Field(
        None,
        description="Their rate at the end of the decay. null: the schedule's final rate, "
        "times their lr_scale.",
    )


class ParameterFacts(NamedTuple):
    """A trained parameter as the whole model has it, however it is split."""

    name: str
    shape: tuple[int, ...]
    # embedding, output, matrix, router, adapter, bias, norm or other.
    role: str

    @classmethod
    def of_plain_tensor(cls, name: str, shape: Sequence[int]) -> Self:
        return cls(name, tuple(shape), "matrix" if len(shape) == 2 else "other")


class UpdateRule(NamedTuple):
    """How a parameter is updated, and which fp32 tensors of its shape are kept for that."""

    # "package.module:Class". Text, so that validating needs no torch.
    algorithm: str
    state_keys: tuple[str, ...]
    # Then the class is a launcher.optim.MatrixAlgorithm.
    whole_matrices: bool = False


class OptimizerOptions(Section):
    """What every optimizer has."""

    # "package.module:Class", a launcher.optim.Algorithm. Text, so that validating needs no torch.
    algorithm: ClassVar[str]
    # What lr=auto gives at width 64. It falls with the square root of the width.
    auto_rates: ClassVar[Mapping[str, float]] = {"new": 5e-3, "pretrained": 1e-4, "lora": 1e-3}

    name: str = Field(description="The algorithm.")
    lr: Rate = Field(
        AUTO,
        description="Peak rate. auto: from the optimizer, the width, and whether the weights "
        "are new, pretrained or under LoRA.",
    )
    lr_scale: Positive = Field(1.0, description="Multiplies lr, so one grid suits all optimizers.")
    clip_grad: Annotated[NonNegative | None, InRun(1.0), IfAbsent(None)] = Field(
        None, description="Largest norm of the whole gradient. null or 0: no clipping."
    )
    l2_regularization: NonNegative = Field(
        0.0, description="This times each weight is added to its gradient, after clipping."
    )
    groups: Items[ParameterGroup] = Field(
        (),
        description="Gives parameters their own lr_scale or weight_decay, by a pattern for "
        "their names. The first match wins.",
    )
    ema_decay: Fraction | None = Field(
        None,
        description="Keep a moving average (EMA) of the weights, with this decay. null: no "
        "average.",
    )
    ema_warmup: bool = Field(True, description="In step n, cap the EMA's decay at (1+n)/(10+n).")
    offload: Annotated[bool, FREE_ON_RESUME] = Field(
        False, description="Keep master weights, state and EMA on the host, and update them there."
    )

    @model_validator(mode="after")
    def _ema_keys_take_effect(self) -> Self:
        if self.adds_ema:
            return self
        is_its_own = f"{self.name} keeps its own EMA, on which this key has no effect"
        if self.ema_decay is not None and not self._declares("ema_decay"):
            raise ValueError(f"ema_decay: {is_its_own}")
        if not self.ema_warmup and not self._declares("ema_warmup"):
            why = is_its_own if self.has_ema else "it needs optimizer.ema_decay"
            raise ValueError(f"ema_warmup: {why}")
        return self

    @model_validator(mode="after")
    def _groups_decay_only_where_there_is_decay(self) -> Self:
        decays = any(group.weight_decay is not None for group in self.groups)
        if decays and not isinstance(self, DecayOptions):
            raise ValueError(f"{self.name} has no weight_decay, so its groups can't set one")
        return self

    def auto_lr(self, weights: Weights, hidden_size: int) -> float:
        return float(f"{self.auto_rates[weights] * math.sqrt(64 / max(hidden_size, 64)):.2g}")

    def batch_problems(self, global_batch_size: int) -> list[str]:
        return []

    def state_keys(self) -> tuple[str, ...]:
        """The fp32 tensors that `algorithm` keeps for each parameter."""
        return ()

    def rule_for(self, parameter: ParameterFacts) -> UpdateRule:
        """Override it to give some parameters another algorithm."""
        return UpdateRule(self.algorithm, self.state_keys())

    def rule_with_ema(self, parameter: ParameterFacts) -> UpdateRule:
        """Its keys are all that is kept, which is all that plans and checkpoints need to know."""
        rule = self.rule_for(parameter)
        return rule._replace(state_keys=self.keys_with_ema(rule.state_keys))

    def keys_with_ema(self, keys: Sequence[str]) -> tuple[str, ...]:
        return (*keys, "ema_params") if self.adds_ema else tuple(keys)

    @property
    def has_ema(self) -> bool:
        return self.adds_ema or "ema_params" in self.state_keys()

    @property
    def adds_ema(self) -> bool:
        """Whether the update step keeps an average, for an algorithm that has none of its own."""
        if self.ema_decay is None or self._declares("ema_decay"):
            return False
        return "ema_params" not in self.state_keys()

    def ema_decay_in(self, number: int) -> float:
        """The share of the average that update `number` keeps."""
        assert self.ema_decay is not None
        cap = (1 + number) / (10 + number) if self.ema_warmup else 1.0
        return min(self.ema_decay, cap)

    @classmethod
    def _declares(cls, key: str) -> bool:
        """Whether a subclass has a key of this name, which then means what it says there."""
        subclasses = cls.__mro__[: cls.__mro__.index(OptimizerOptions)]
        return any(key in inspect.get_annotations(each) for each in subclasses)

    def group_of(self, name: str) -> ParameterGroup | None:
        return next((group for group in self.groups if re.search(group.match, name)), None)

    def exclusions(self) -> dict[str, tuple[str, ...]]:
        """The keys that hold lists of name patterns."""
        return {}

    def is_decayed(self, name: str, full_ndim: int) -> bool:
        return False

    def is_layer_adapted(self, name: str, full_ndim: int) -> bool:
        """Whether the update needs the norms of this whole parameter and its gradient."""
        return False


class DecayOptions(OptimizerOptions):
    """The base of optimizers that have weight decay."""

    weight_decay: NonNegative = Field(0.0, description=DECAY)
    decay_biases_and_norms: bool = Field(True, description=DECAY_OF_VECTORS)
    exclude_from_weight_decay: Items[NamePattern] = Field(
        (), description="Regular expressions for names that get no decay."
    )

    def exclusions(self) -> dict[str, tuple[str, ...]]:
        return {"exclude_from_weight_decay": self.exclude_from_weight_decay}

    def is_decayed(self, name: str, full_ndim: int) -> bool:
        if full_ndim <= 1 and not self.decay_biases_and_norms:
            return False
        return not matches_any(self.exclude_from_weight_decay, name)


def matches_any(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


OPTIMIZERS: Choices[OptimizerOptions] = Choices("optimizer", default="adamw")
Registered = TypeVar("Registered", bound=type[OptimizerOptions])


def register_optimizer(options_class: Registered) -> Registered:
    """Class decorator: offer an optimizer under the default of its `name` field."""
    if not hasattr(options_class, "algorithm"):
        raise TypeError(f'{options_class.__name__} needs algorithm = "package.module:Class"')
    OPTIMIZERS.add(options_class)
    return options_class


optimizer_names = OPTIMIZERS.names
optimizer_options_class = OPTIMIZERS.options_class
parse_optimizer = OPTIMIZERS.parse


class AdamOptions(DecayOptions):
    """What every optimizer with AdamW in it has."""

    algorithm = "launcher.optim.adamw:AdamW"

    weight_decay: Annotated[NonNegative, InRun(0.1), IfAbsent(0.01)] = Field(
        0.01, description=DECAY
    )
    decay_biases_and_norms: Annotated[bool, InRun(False), IfAbsent(True)] = Field(
        True, description=DECAY_OF_VECTORS
    )
    betas: Annotated[Betas, InRun((0.9, 0.95)), IfAbsent((0.9, 0.999))] = Field(
        (0.9, 0.999), description="Decay of the gradient's mean and of its mean square."
    )
    eps: Positive = Field(1e-8, description="Added to the root mean square.")
    adam_w_mode: bool = Field(
        True, description="false: Adam, with weight_decay added to the gradient as L2."
    )
    bias_correction: bool = Field(True, description="Correct the moments for starting at 0.")

    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")
