"""The learning rate as a function of the number of updates already made."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from launcher.errors import ConfigError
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


def build_schedule(
    options: ScheduleOptions | Mapping[str, Any],
    *,
    lr: float,
    total_steps: int,
    steps_per_epoch: float | None = None,
    global_batch_size: int = 1,
    lr_scale: float = 1.0,
) -> Schedule:
    """The rate of update t, from 0. It keeps no state, so a resumed run needs only t."""
    section = parse_schedule(options)
    _check_epochs_are_known(section, steps_per_epoch)
    if problems := section.rate_problems(lr, lr_scale, global_batch_size):
        raise ConfigError(problems)
    epoch = steps_per_epoch or 0.0
    peak = section.peak_rate(lr, lr_scale, global_batch_size)
    warmup = _warmup_steps(section, total_steps, epoch)
    shift = 0 if section.warmup_mode == "mask" else warmup
    last_step = total_steps - 1 - shift

    if isinstance(section, SteppedOptions):
        rates = section.stretch_rates(lr, lr_scale, global_batch_size)
        shape = _stepped(section, rates, last_step, epoch)
    elif isinstance(section, DecayingOptions):
        shape = _decaying(section, peak, total_steps, last_step, epoch)
    else:
        shape = lambda _: peak  # noqa: E731

    def rate(step: int) -> float:
        if section.staircase:
            step = min(step, math.ceil(_whole(_whole_below(step / epoch) * epoch)))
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
    )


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


def _warmup_steps(options: ScheduleOptions, total_steps: int, epoch: float) -> int:
    if options.warmup_steps is not None:
        return options.warmup_steps
    if options.warmup_epochs is not None:
        return _whole_below(options.warmup_epochs * epoch)
    if options.warmup_fraction is not None:
        return _whole_below(options.warmup_fraction * total_steps)
    if options.warmup_mode in ("shift", "mask"):
        return _whole_below(DEFAULT_WARMUP_FRACTION * total_steps)
    return 0


def _decaying(
    options: DecayingOptions, peak: float, total_steps: int, last_step: int, epoch: float
) -> Schedule:
    final = options.final_lr or peak * (options.final_lr_ratio or 0.0)
    length = options.decay_steps or (options.decay_epochs or 0.0) * epoch
    start = 0.0
    curve = _CURVES["cosine"]
    if isinstance(options, PolynomialOptions):
        curve = lambda done: (1 - done) ** options.power  # noqa: E731
    if isinstance(options, WsdOptions):
        curve = _CURVES[options.decay_shape]
        start = options.stable_steps or 0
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


def _stepped(options: SteppedOptions, rates: list[float], last_step: int, epoch: float) -> Schedule:
    if options.boundary_epochs is not None:
        boundaries = [_whole(epochs * epoch) for epochs in options.boundary_epochs]
    elif options.boundaries is not None:
        boundaries = list(options.boundaries)
    else:
        boundaries = [max(last_step, 0) * (1 - 0.5**index) for index in range(1, len(rates))]
    return lambda step: rates[bisect_left(boundaries, step)]
