"""One options class per shape of learning-rate schedule, picked by `name`."""

from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from launcher.options.base import (
    AnyCase,
    Count,
    Fraction,
    Index,
    Items,
    NonNegative,
    OffMeansNone,
    Positive,
    Section,
)
from launcher.options.choices import Choices
from launcher.options.traits import IfAbsent, InRun

DEFAULT_WARMUP_FRACTION = 0.03
DEFAULT_WSD_DECAY_FRACTION = 0.2
DEFAULT_STRETCHES = 3

WarmupMode = Annotated[Literal["shift", "mask", "none"], OffMeansNone] | None
WARMUP_MODE = (
    "shift starts the schedule after the warm-up. mask starts it at step 0, "
    "and multiplies its first steps by the warm-up's ramp. Either warms up for 3% of the "
    "run unless a length is given. null: shift if a length is given."
)


class ScheduleOptions(Section):
    """What every schedule has."""

    # Keys that say one thing in different units.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("warmup_steps", "warmup_epochs", "warmup_fraction"),
        ("decay_steps", "decay_epochs", "decay_fraction"),
        ("final_lr", "final_lr_ratio"),
        ("boundaries", "boundary_epochs"),
        ("values", "factors"),
    )

    name: str = Field(description="The shape.")
    warmup_mode: WarmupMode = Field(None, description=WARMUP_MODE)
    warmup_steps: Index | None = Field(None, description="Length of the warm-up. 0: none.")
    warmup_epochs: NonNegative | None = Field(None, description="The same in epochs.")
    warmup_fraction: Fraction | None = Field(None, description="The same as a share of the run.")
    staircase: bool = Field(
        False,
        description="Change the rate only between epochs: each epoch keeps the rate of its "
        "first step.",
    )
    scale_by_batch: bool = Field(False, description="Multiply the rate by the global batch size.")

    @model_validator(mode="after")
    def _each_thing_is_said_once(self) -> Self:
        for keys in self.alternatives:
            given = [key for key in keys if getattr(self, key, None) is not None]
            if len(given) > 1:
                raise ValueError(f"{' and '.join(given)} set the same thing. Give only one")
        has_length = self.warmup_steps or self.warmup_epochs or self.warmup_fraction
        if self.warmup_mode == "none" and has_length:
            raise ValueError("a warm-up length is given, but warmup_mode is none")
        return self

    def peak_rate(self, lr: float, lr_scale: float, global_batch_size: int) -> float:
        """The highest rate that the schedule reaches, from the optimizer's `lr` and `lr_scale`."""
        return self.batch_scaled(lr * lr_scale, global_batch_size)

    def batch_scaled(self, rate: float, global_batch_size: int) -> float:
        return rate * global_batch_size if self.scale_by_batch else rate

    def rate_problems(self, lr: float, lr_scale: float, global_batch_size: int) -> list[str]:
        """What does not fit the optimizer's `lr` and `lr_scale`."""
        return []


class ConstOptions(ScheduleOptions):
    """A constant rate."""

    name: Literal["const"] = Field("const", description="The shape.")


class DecayingOptions(ScheduleOptions):
    """The base of shapes that fall to a final rate."""

    warmup_mode: Annotated[WarmupMode, InRun("shift"), IfAbsent(None)] = Field(
        None, description=WARMUP_MODE
    )
    decay_steps: Count | None = Field(
        None, description="Length of the decay. null: it ends on the run's last step."
    )
    decay_epochs: Positive | None = Field(None, description="The same in epochs.")
    final_lr: NonNegative | None = Field(None, description="The rate at the end. null: 0.")
    final_lr_ratio: Fraction | None = Field(None, description="The same as a share of the peak.")
    ends_above_zero: Annotated[bool | None, IfAbsent(False)] = Field(
        None,
        description="If the last step's rate would be 0, give it half of the previous step's. "
        "null: on, unless a final rate is given.",
    )

    def rate_problems(self, lr: float, lr_scale: float, global_batch_size: int) -> list[str]:
        peak = self.peak_rate(lr, lr_scale, global_batch_size)
        if self.final_lr is not None and self.final_lr > peak:
            return [f"schedule.final_lr: {self.final_lr:g} is above the peak rate, {peak:g}."]
        return []


class CosineOptions(DecayingOptions):
    """Half a cosine wave."""

    name: Literal["cosine"] = Field("cosine", description="The shape.")


class PolynomialOptions(DecayingOptions):
    """A power of the share of the decay that is left."""

    name: Literal["polynomial"] = Field("polynomial", description="The shape.")
    power: Positive = Field(1.0, description="The exponent. 1 is a linear decay.")


class WsdOptions(DecayingOptions):
    """Warm-up, a stable rate, then a decay over the last part of the run."""

    name: Literal["wsd"] = Field("wsd", description="The shape.")
    decay_steps: Count | None = Field(
        None, description="Length of the decay. null: 20% of the run, or all after stable_steps."
    )
    decay_fraction: Fraction | None = Field(None, description="The same as a share of the run.")
    stable_steps: Index | None = Field(
        None,
        description="Steps before the decay starts. null: so many that the decay ends on the "
        "run's last step.",
    )
    decay_shape: Annotated[Literal["linear", "cosine", "exponential", "minus_sqrt"], AnyCase] = (
        Field("linear", description="The curve of the decay, named as in Megatron.")
    )


class SteppedOptions(ScheduleOptions):
    """A rate that drops after each boundary."""

    name: Literal["stepped"] = Field("stepped", description="The shape.")
    boundaries: Items[NonNegative] | None = Field(
        None, description="Steps after which the rate changes. null: at 1/2, 3/4, ... of the run."
    )
    boundary_epochs: Items[NonNegative] | None = Field(None, description="The same in epochs.")
    factors: Annotated[Items[NonNegative], Field(min_length=1)] | None = Field(
        None,
        description="The rate before the first boundary and after each one, as multiples of "
        "optimizer.lr. null: 1, 0.1, ...",
    )
    values: Annotated[Items[NonNegative], Field(min_length=1)] | None = Field(
        None,
        description="The rate before the first boundary and after each one, as absolute "
        "values that replace optimizer.lr.",
    )

    @model_validator(mode="after")
    def _one_rate_for_each_stretch(self) -> Self:
        boundaries = self.boundary_epochs if self.boundaries is None else self.boundaries
        if boundaries is None:
            return self
        if any(earlier >= later for earlier, later in pairwise(boundaries)):
            raise ValueError(f"the boundaries must rise, but are {list(boundaries)}")
        rates = self.values or self.factors
        if rates and len(rates) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} boundaries need {len(boundaries) + 1} "
                f"{'values' if self.values else 'factors'}, but there are {len(rates)}"
            )
        return self

    @property
    def stretches(self) -> int:
        boundaries = self.boundary_epochs if self.boundaries is None else self.boundaries
        if boundaries is not None:
            return len(boundaries) + 1
        return len(self.values or self.factors or ()) or DEFAULT_STRETCHES

    def stretch_rates(self, lr: float, lr_scale: float, global_batch_size: int) -> list[float]:
        factors = self.factors or [0.1**index for index in range(self.stretches)]
        rates = self.values or [lr * lr_scale * factor for factor in factors]
        return [self.batch_scaled(rate, global_batch_size) for rate in rates]

    def peak_rate(self, lr: float, lr_scale: float, global_batch_size: int) -> float:
        return max(self.stretch_rates(lr, lr_scale, global_batch_size))

    def rate_problems(self, lr: float, lr_scale: float, global_batch_size: int) -> list[str]:
        if self.values and lr_scale != 1:
            return [
                "optimizer.lr_scale: it has no effect, as schedule.values sets the learning "
                "rates directly. Use schedule.factors."
            ]
        return []


SCHEDULES: Choices[ScheduleOptions] = Choices("schedule", default="cosine")
for _shape in (CosineOptions, ConstOptions, PolynomialOptions, SteppedOptions, WsdOptions):
    SCHEDULES.add(_shape)

parse_schedule = SCHEDULES.parse
