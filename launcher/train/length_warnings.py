"""Warnings about a run's length, which only its data can tell. `plan` and the run give them."""

import math
from collections.abc import Iterator

from launcher.optim.schedules import schedule_of
from launcher.schema import Config

# A default fine-tune of fewer steps leaves the answers as they were.
FEWEST_TUNING_STEPS = 20
ADVISED_TUNING_STEPS = 100


def doubts_about_length(config: Config, total_steps: int, steps_per_epoch: float) -> Iterator[str]:
    is_tuning = config.first_weights.is_pretrained and config.finetune.name != "none"
    if is_tuning and "train.epochs" in config.implied and total_steps < FEWEST_TUNING_STEPS:
        yield (
            f"One epoch of this data is {total_steps} step(s), which will hardly change the model. "
            f"Add more data, or train.epochs={math.ceil(ADVISED_TUNING_STEPS / steps_per_epoch)}."
        )
    rate = schedule_of(config, total_steps, steps_per_epoch)
    if total_steps > 2 and rate(total_steps - 2) == rate(total_steps - 1) == 0:
        yield (
            "schedule: the learning rate is 0 before the run's end, so its last steps learn "
            "nothing. End the run sooner, or let the schedule end above 0."
        )
