"""The learning rate as a function of the number of updates already made."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from launcher.errors import ConfigError
from launcher.options.batch_sizes import BatchSizes
from launcher.options.optimizer import ParameterGroup
from launcher.options.schedule import (
    DEFAULT_WARMUP_FRACTION,
    DEFAULT_WSD_DECAY_FRACTION,
    DecayingOptions,
    PolynomialOptions,
    ScheduleOptions,
    SteppedOptions,
    WsdOptions,
    parse_schedule,
)

if TYPE_CHECKING:
    from launcher.schema import Config

Schedule = Callable[[int], float]

# The share of (peak - final) that is left when this share of the decay is done.
_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass(frozen=True)
class _Epochs:
    """Turns epochs into steps. Under a batch schedule that depends on where they begin."""

    # Of the global batch size.
    steps_per_epoch: float
    global_batch_size: int
    sizes: BatchSizes

    def steps(self, epochs: float, after: int = 0) -> float:
        """The steps that so many epochs take, after `after` steps. Fewer than 0 count backwards."""
        rows = Fraction(_whole(epochs * self.steps_per_epoch * self.global_batch_size))
        return float(self.sizes.steps_for(self.sizes.rows_in(after) + rows) - after)

    def first_step(self, step: int) -> int:
        """The first update, from 0, of the epoch in which this one begins."""
        full_steps = self.sizes.rows_in(step) / self.global_batch_size
        epoch = _whole_below(full_steps / self.steps_per_epoch)
        return min(step, math.ceil(_whole(self.steps(epoch))))


def build_schedule(
    options: ScheduleOptions | Mapping[str, Any],
    *,
    lr: float,
    total_steps: int,
    steps_per_epoch: float | None = None,
    global_batch_size: int = 1,
    lr_scale: float = 1.0,
    batch_schedule: Sequence[Sequence[int]] | None = None,
) -> Schedule:
    """The rate of update t, from 0. It keeps no state, so a resumed run needs only t.

    With a `batch_schedule`, `steps_per_epoch` is what an epoch would take at `global_batch_size`.
    """
    section = parse_schedule(options)
    _check_epochs_are_known(section, steps_per_epoch)
    sizes = BatchSizes(batch_schedule or [(1, global_batch_size)])
    epochs = _Epochs(steps_per_epoch or 0.0, global_batch_size, sizes)
    by_size = {
        size: _at_batch_size(section, lr, lr_scale, size, total_steps, epochs)
        for size in sizes.sizes
    }
    return lambda step: by_size[sizes.at(step + 1)](step)


def _at_batch_size(
    section: ScheduleOptions,
    lr: float,
    lr_scale: float,
    global_batch_size: int,
    total_steps: int,
    epochs: _Epochs,
) -> Schedule:
    if problems := section.rate_problems(lr, lr_scale, global_batch_size):
        raise ConfigError(problems)
    peak = section.peak_rate(lr, lr_scale, global_batch_size)
    warmup = _warmup_steps(section, total_steps, epochs)
    shift = 0 if section.warmup_mode == "mask" else warmup
    last_step = total_steps - 1 - shift

    if isinstance(section, SteppedOptions):
        rates = section.stretch_rates(lr, lr_scale, global_batch_size)
        shape = _stepped(section, rates, last_step, epochs, shift)
    elif isinstance(section, DecayingOptions):
        shape = _decaying(section, peak, total_steps, epochs, shift)
    else:
        shape = lambda _: peak  # noqa: E731

    def rate(step: int) -> float:
        if section.staircase:
            step = epochs.first_step(step)
        ramp = min(1.0, (step + 1) / (warmup + 1))
        return ramp * shape(max(step - shift, 0))

    if isinstance(section, DecayingOptions) and section.ends_above_zero and total_steps > 1:
        end = total_steps - 1
        return lambda step: rate(step) or (rate(end - 1) / 2 if step == end else 0.0)
    return rate


def schedule_of(config: "Config", total_steps: int, steps_per_epoch: float) -> Schedule:
    return build_schedule(
        config.schedule,
        lr=float(config.optimizer.lr),
        lr_scale=config.optimizer.lr_scale,
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
        global_batch_size=config.train.global_batch_size,
        batch_schedule=config.train.batch_schedule,
    )


def group_schedules_of(
    config: "Config", total_steps: int, steps_per_epoch: float
) -> dict[ParameterGroup, Schedule]:
    """Of the groups whose rate is no fixed multiple of the others'."""
    schedules = {}
    for group in config.optimizer.groups:
        if group.final_lr is not None:
            end = {"final_lr": group.final_lr, "final_lr_ratio": None, "ends_above_zero": False}
            peak = {"lr_scale": config.optimizer.lr_scale * group.lr_scale}
            sections = {
                "schedule": config.schedule.model_copy(update=end),
                "optimizer": config.optimizer.model_copy(update=peak),
            }
            own = config.model_copy(update=sections)
            schedules[group] = schedule_of(own, total_steps, steps_per_epoch)
    return schedules


def _whole(number: float) -> float:
    """Drop the rounding error of a product such as 0.29 * 100."""
    return round(number, 9)


def _whole_below(number: float) -> int:
    return math.floor(_whole(number))


def _check_epochs_are_known(options: ScheduleOptions, steps_per_epoch: float | None) -> None:
    keys = ("warmup_epochs", "decay_epochs", "boundary_epochs", "staircase")
    in_epochs = [key for key in keys if getattr(options, key, None)]
    if in_epochs and not (steps_per_epoch and steps_per_epoch > 0):
        raise ConfigError(f"schedule.{key}: needs steps_per_epoch." for key in in_epochs)


def _warmup_steps(options: ScheduleOptions, total_steps: int, epochs: _Epochs) -> int:
    if options.warmup_steps is not None:
        return options.warmup_steps
    if options.warmup_epochs is not None:
        return _whole_below(epochs.steps(options.warmup_epochs))
    if options.warmup_fraction is not None:
        return _whole_below(options.warmup_fraction * total_steps)
    if options.warmup_mode in ("shift", "mask"):
        return _whole_below(DEFAULT_WARMUP_FRACTION * total_steps)
    return 0


def _decaying(
    options: DecayingOptions, peak: float, total_steps: int, epochs: _Epochs, shift: int
) -> Schedule:
    final = options.final_lr or peak * (options.final_lr_ratio or 0.0)
    last_step, decay_epochs = total_steps - 1 - shift, options.decay_epochs or 0.0
    length = options.decay_steps or epochs.steps(decay_epochs, shift)
    start = 0.0
    curve = _CURVES["cosine"]
    if isinstance(options, PolynomialOptions):
        curve = lambda done: (1 - done) ** options.power  # noqa: E731
    if isinstance(options, WsdOptions):
        curve = _CURVES[options.decay_shape]
        start = options.stable_steps or 0
        if decay_epochs and options.stable_steps is None:
            length = -epochs.steps(-decay_epochs, total_steps - 1)
        elif decay_epochs:
            length = epochs.steps(decay_epochs, shift + int(start))
        if options.decay_fraction is not None:
            length = max(options.decay_fraction * total_steps, 1)
        if options.stable_steps is None:
            wanted = length or max(DEFAULT_WSD_DECAY_FRACTION * total_steps, 1)
            start = max(last_step - wanted, 0)
    length = length or max(last_step - start, 1)

    def rate(step: int) -> float:
        done = min(max(step - start, 0) / length, 1.0)
        return peak if done == 0 else final + (peak - final) * curve(done)

    return rate


def _stepped(
    options: SteppedOptions, rates: list[float], last_step: int, epochs: _Epochs, shift: int
) -> Schedule:
    if options.boundary_epochs is not None:
        boundaries = [_whole(epochs.steps(each, shift)) for each in options.boundary_epochs]
    elif options.boundaries is not None:
        boundaries = list(options.boundaries)
    else:
        boundaries = [max(last_step, 0) * (1 - 0.5**index) for index in range(1, len(rates))]
    return lambda step: rates[bisect_left(boundaries, step)]
