"""One options class per optimizer, picked by `name`. Plugins add theirs with register_optimizer."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import Field, ValidationError, WrapValidator, model_validator

from launcher.options.base import (
    BelowOne,
    Fraction,
    Items,
    NamePattern,
    NonNegative,
    Number,
    Positive,
    Section,
)
from launcher.options.choices import Choices
from launcher.options.traits import AlwaysFilled

Weights = Literal["new", "pretrained", "lora"]


def _one_message_for_a_bad_rate(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"{value!r} is not a rate. Give a number from 0, or auto") from None


Exponent = Annotated[float, Field(ge=-64, le=64), *get_args(Number)[1:]]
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


class ParameterGroup(Section):
    """Parameters that get a rate or a decay of their own."""

    match: NamePattern = Field(description="Regular expression, searched for in each name.")
    lr_scale: NonNegative = Field(1.0, description="Multiplies the rate of these parameters.")
    weight_decay: NonNegative | None = Field(
        None, description="Their decay, over any exemption. null: the optimizer's."
    )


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
    clip_grad: NonNegative | None = Field(
        None, description="Largest norm of the whole gradient. null or 0: no clipping."
    )
    l2_regularization: NonNegative = Field(
        0.0, description="This times each weight is added to its gradient, after clipping."
    )
    groups: Items[ParameterGroup] = Field(
        (), description="Own lr_scale or weight_decay by name pattern. The first match wins."
    )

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
        """The fp32 tensors kept for each parameter, which is all that checkpoints need to know."""
        return ()

    @property
    def has_ema(self) -> bool:
        return "ema_params" in self.state_keys()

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

    weight_decay: NonNegative = Field(0.0, description="Decay, multiplied by the step's rate.")
    decay_biases_and_norms: bool = Field(
        True, description="false exempts every tensor of at most one dimension from decay."
    )
    exclude_from_weight_decay: Items[NamePattern] = Field(
        (), description="Regular expressions for names that get no decay."
    )

    def exclusions(self) -> dict[str, tuple[str, ...]]:
        return {"exclude_from_weight_decay": self.exclude_from_weight_decay}

    def is_decayed(self, name: str, full_ndim: int) -> bool:
        if full_ndim <= 1 and not self.decay_biases_and_norms:
            return False
        return not _matches_any(self.exclude_from_weight_decay, name)


def _matches_any(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


_OPTIMIZERS: Choices[OptimizerOptions] = Choices("optimizer", default="adamw")
Registered = TypeVar("Registered", bound=type[OptimizerOptions])


def register_optimizer(options_class: Registered) -> Registered:
    """Class decorator: offer an optimizer under the default of its `name` field."""
    if not hasattr(options_class, "algorithm"):
        raise TypeError(f'{options_class.__name__} needs algorithm = "package.module:Class"')
    _OPTIMIZERS.add(options_class)
    return options_class


optimizer_names = _OPTIMIZERS.names
optimizer_options_class = _OPTIMIZERS.options_class
parse_optimizer = _OPTIMIZERS.parse


class AdamOptions(DecayOptions):
    """What both AdamWs have."""

    algorithm = "launcher.optim.adamw:AdamW"

    weight_decay: NonNegative = Field(0.01, description="Decay, multiplied by the step's rate.")
    betas: Annotated[Items[BelowOne], Field(min_length=2, max_length=2)] = Field(
        (0.9, 0.999), description="Decay of the gradient's mean and of its mean square."
    )
    eps: Positive = Field(1e-8, description="Added to the root mean square.")
    adam_w_mode: bool = Field(
        True, description="false: Adam, with weight_decay added to the gradient as L2."
    )
    bias_correction: bool = Field(True, description="Correct the moments for starting at 0.")

    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")


@register_optimizer
class AdamWOptions(AdamOptions):
    """AdamW, as in torch."""

    name: Literal["adamw"] = Field("adamw", description="The algorithm.")


@register_optimizer
class FusedEmaAdamWOptions(AdamOptions):
    """AdamW and a moving average of the weights, in one pass."""

    name: Literal["fused_ema_adamw"] = Field("fused_ema_adamw", description="The algorithm.")
    ema_decay: Fraction = Field(0.9999, description="Share of the average that each step keeps.")
    ema_warmup: bool = Field(True, description="Cap the decay at (1+n)/(10+n) in step n.")

    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "ema_params")


class MomentumOptions(DecayOptions):
    """What SGD and LARS have."""

    momentum: BelowOne = Field(0.9, description="Share of the velocity that each step keeps.")
    nesterov: bool = Field(False, description="Look one step ahead along the velocity.")

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    def state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()


@register_optimizer
class SgdOptions(MomentumOptions):
    """SGD with the rate inside the velocity, and decoupled decay."""

    algorithm = "launcher.optim.sgd:Sgd"
    auto_rates: ClassVar[Mapping[str, float]] = {"new": 0.1, "pretrained": 2e-3, "lora": 3e-2}

    name: Literal["sgd"] = Field("sgd", description="The algorithm.")


@register_optimizer
class LarsOptions(MomentumOptions):
    """SGD with each parameter's step scaled by its weight norm over its gradient norm."""

    algorithm = "launcher.optim.lars:Lars"
    auto_rates: ClassVar[Mapping[str, float]] = {"new": 3.0, "pretrained": 1e-2, "lora": 0.3}

    name: Literal["lars"] = Field("lars", description="The algorithm.")
    eeta: Positive = Field(1e-3, description="Trust coefficient: step size over weight size.")
    epsilon: NonNegative = Field(0.0, description="Added to the trust ratio's denominator.")
    decay_biases_and_norms: bool = Field(
        False, description="false exempts every tensor of at most one dimension from decay."
    )
    adapt_biases_and_norms: bool = Field(
        False, description="false gives every tensor of at most one dimension a trust ratio of 1."
    )
    exclude_from_layer_adaptation: Items[NamePattern] = Field(
        (), description="Regular expressions for names that get a trust ratio of 1 and no decay."
    )

    def exclusions(self) -> dict[str, tuple[str, ...]]:
        own = {"exclude_from_layer_adaptation": self.exclude_from_layer_adaptation}
        return super().exclusions() | own

    def is_decayed(self, name: str, full_ndim: int) -> bool:
        excluded = _matches_any(self.exclude_from_layer_adaptation, name)
        return not excluded and super().is_decayed(name, full_ndim)

    def is_layer_adapted(self, name: str, full_ndim: int) -> bool:
        excluded = _matches_any(self.exclude_from_layer_adaptation, name)
        return not excluded and (full_ndim > 1 or self.adapt_biases_and_norms)


@register_optimizer
class RmsPropOptions(OptimizerOptions):
    """RMSprop whose decay follows the batch size."""

    algorithm = "launcher.optim.rmsprop:RmsProp"
    auto_rates: ClassVar[Mapping[str, float]] = {"new": 2e-4, "pretrained": 5e-6, "lora": 5e-5}

    name: Literal["rmsprop"] = Field("rmsprop", description="The algorithm.")
    momentum: BelowOne = Field(0.9, description="Share of the velocity that each step keeps.")
    base_decay_exponent: Exponent = Field(
        -14.0, description="The mean square decays by 1 - 2^this * global_batch_size."
    )
    epsilon: Positive = Field(
        1e-7, description="Added under the root with momentum, and after the root without."
    )

    def rho(self, global_batch_size: int) -> float:
        return 1 - 2.0**self.base_decay_exponent * global_batch_size

    def batch_problems(self, global_batch_size: int) -> list[str]:
        rho = self.rho(global_batch_size)
        if 0 <= rho < 1:
            return []
        highest = -math.ceil(math.log2(global_batch_size))
        advice = f"Use {highest} or less" if rho < 0 else "Use a higher exponent"
        return [
            f"optimizer.base_decay_exponent: rho = 1 - 2^{self.base_decay_exponent:g} * "
            f"{global_batch_size} (the global batch size) = {rho:g}, outside [0, 1). {advice}."
        ]

    def state_keys(self) -> tuple[str, ...]:
        return ("square_avg", "momentum_buffer") if self.momentum else ("square_avg",)
