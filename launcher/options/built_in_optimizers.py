"""The options of the optimizers that the launcher ships."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Fraction,
    Items,
    NamePattern,
    NonNegative,
    Number,
    Positive,
)
from launcher.options.optimizer import (
    DECAY,
    DECAY_OF_VECTORS,
    AdamOptions,
    DecayOptions,
    OptimizerOptions,
    ParameterFacts,
    UpdateRule,
    matches_any,
    register_optimizer,
)
from launcher.options.traits import IfAbsent, InRun

Exponent = Annotated[float, Field(ge=-64, le=64), *get_args(Number)[1:]]


@register_optimizer
class AdamWOptions(AdamOptions):
    """AdamW, as in torch."""

    name: Literal["adamw"] = Field("adamw", description="The algorithm.")
    # These are no keys here: with an average, it is fused_ema_adamw.
    ema_decay: ClassVar[None] = None  # type: ignore[misc]
    ema_warmup: ClassVar[bool] = True  # type: ignore[misc]


@register_optimizer
class FusedEmaAdamWOptions(AdamOptions):
    """AdamW and a moving average of the weights, in one pass."""

    name: Literal["fused_ema_adamw"] = Field("fused_ema_adamw", description="The algorithm.")
    ema_decay: Fraction = Field(0.9999, description="Decay of the weights' moving average (EMA).")
    ema_warmup: bool = Field(True, description="In step n, cap the EMA's decay at (1+n)/(10+n).")

    @property
    def adds_ema(self) -> bool:
        return True


class MomentumOptions(DecayOptions):
    """What SGD and LARS have."""

    momentum: BelowOne = Field(
        0.9, description="Momentum: the share of the previous update that each step keeps."
    )
    nesterov: bool = Field(False, description="Use Nesterov momentum.")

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
    weight_decay: Annotated[NonNegative, InRun(1e-4), IfAbsent(0.0)] = Field(0.0, description=DECAY)
    eeta: Positive = Field(1e-3, description="Trust coefficient: step size over weight size.")
    epsilon: NonNegative = Field(0.0, description="Added to the trust ratio's denominator.")
    decay_biases_and_norms: bool = Field(False, description=DECAY_OF_VECTORS)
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
        excluded = matches_any(self.exclude_from_layer_adaptation, name)
        return not excluded and super().is_decayed(name, full_ndim)

    def is_layer_adapted(self, name: str, full_ndim: int) -> bool:
        excluded = matches_any(self.exclude_from_layer_adaptation, name)
        return not excluded and (full_ndim > 1 or self.adapt_biases_and_norms)


@register_optimizer
class RmsPropOptions(OptimizerOptions):
    """RMSprop whose decay follows the batch size."""

    algorithm = "launcher.optim.rmsprop:RmsProp"
    auto_rates: ClassVar[Mapping[str, float]] = {"new": 2e-4, "pretrained": 5e-6, "lora": 5e-5}

    name: Literal["rmsprop"] = Field("rmsprop", description="The algorithm.")
    momentum: BelowOne = Field(
        0.9, description="Momentum: the share of the previous update that each step keeps."
    )
    base_decay_exponent: Exponent = Field(
        -14.0, description="The mean square decays by 1 - 2^this * global_batch_size."
    )
    epsilon: Positive = Field(
        1e-7,
        description="Added to the mean square before its root is taken. With momentum=0 it is "
        "added to the root.",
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


# (a, b, c) of each iteration, by their names in NVIDIA's Emerging-Optimizers, which Megatron uses.
NEWTON_SCHULZ = {
    "simple": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
USUAL_ADAMW_NAMES = ("embed", "lm_head", "output_layer")


@register_optimizer
class MuonOptions(AdamOptions):
    """Orthogonalized momentum for the hidden matrices, and AdamW for the other parameters."""

    name: Literal["muon"] = Field("muon", description="The algorithm.")
    momentum: BelowOne = Field(
        0.95, description="Momentum: the decay of the gradient's moving average."
    )
    nesterov: bool = Field(True, description="Use Nesterov momentum.")
    ns_steps: Annotated[Count, Field(le=100)] = Field(5, description="Newton-Schulz iterations.")
    coefficients: Annotated[Literal["simple", "quintic"], AnyCase] = Field(
        "simple",
        description="The Newton-Schulz coefficients: simple is torch's, and quintic is "
        "Megatron's, which needs ns_steps to be a multiple of 5.",
    )
    scale: Annotated[Literal["match_rms_adamw", "spectral"], AnyCase] = Field(
        "match_rms_adamw",
        description="spectral multiplies a matrix's update by sqrt(max(rows, columns)). "
        "match_rms_adamw takes a fifth of that, so that AdamW's learning rate suits Muon too.",
    )
    adamw_for: Items[NamePattern] = Field(
        USUAL_ADAMW_NAMES, description="Regular expressions for matrices that get AdamW."
    )

    @model_validator(mode="after")
    def _whole_cycles_of_coefficients(self) -> Self:
        # The first of them overshoot on purpose, and rely on the last to come back.
        if self.ns_steps % (count := len(NEWTON_SCHULZ[self.coefficients])):
            raise ValueError(f"ns_steps: {self.coefficients} needs a multiple of {count}")
        return self

    def rule_for(self, parameter: ParameterFacts) -> UpdateRule:
        name, _, role = parameter
        if role in ("matrix", "adapter") and not matches_any(self.adamw_for, name):
            return UpdateRule("launcher.optim.muon:Muon", ("momentum_buffer",), whole_matrices=True)
        return super().rule_for(parameter)

    def exclusions(self) -> dict[str, tuple[str, ...]]:
        # No model has all of the usual names, and some have none.
        own = tuple(each for each in self.adamw_for if each not in USUAL_ADAMW_NAMES)
        return super().exclusions() | {"adamw_for": own}

    def iterations(self) -> tuple[tuple[float, float, float], ...]:
        cycle = NEWTON_SCHULZ[self.coefficients]
        return cycle * (self.ns_steps // len(cycle))

    def scale_of(self, rows: int, columns: int) -> float:
        return math.sqrt(max(rows, columns)) * (1.0 if self.scale == "spectral" else 0.2)
