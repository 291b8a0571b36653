"""Warnings about a run's length, which only its data can tell. `plan` and the run give them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from launcher.errors import first_few
from launcher.optim.schedules import schedule_of
from launcher.schema import Config

# A default fine-tune of fewer steps leaves the answers as they were.
FEWEST_TUNING_STEPS = 20
ADVISED_TUNING_STEPS = 100
MOST_EPOCHS = 4


def doubts_about_length(config: Config, total_steps: int, steps_per_epoch: float) -> Iterator[str]:
    is_tuning = config.first_weights.is_pretrained and config.finetune.name != "none"
    if is_tuning and "train.epochs" in config.implied and total_steps < FEWEST_TUNING_STEPS:
        rows_per_epoch = steps_per_epoch * config.train.global_batch_size
        epochs = math.ceil(config.train.batch_sizes.rows_in(ADVISED_TUNING_STEPS) / rows_per_epoch)
        advice = f"Add more data, or train.epochs={epochs}."
        if config.finetune.scores_rows:
            rows = f"{config.finetune.row_noun}s"
            advice = f"Add more {rows}. Many epochs on so little data can make the model worse."
        yield (
            f"One epoch of this data is {total_steps} step(s), which will hardly change the model. "
            + advice
        )
    rate = schedule_of(config, total_steps, steps_per_epoch)
    if total_steps > 2 and rate(total_steps - 2) == rate(total_steps - 1) == 0:
        yield (
            "schedule: the learning rate is 0 before the run's end, so its last steps learn "
            "nothing. End the run sooner, or let the schedule end above 0."
        )
    schedule = config.schedule
    if (schedule.warmup_steps or (schedule.warmup_epochs or 0) * steps_per_epoch) > total_steps:
        yield (
            f"schedule: the run ends at step {total_steps}, during its warm-up, so it never "
            "reaches the peak learning rate. Shorten the warm-up, or lengthen the run."
        )
    if unreached := [step for step, _ in config.train.batch_sizes.stages if step > total_steps]:
        yield (
            f"train.batch_schedule: the run ends at step {total_steps}, so it never reaches the "
            f"batch of step {unreached[0]}."
        )
    if unreached := [
        step for step, _ in config.dataset.weight_schedule or () if step > total_steps
    ]:
        yield (
            f"dataset.weight_schedule: the run ends at step {total_steps}, so it never reaches the "
            f"weights of step {unreached[0]}."
        )
    if unreached := [step for step in config.train.skip_steps or () if step > total_steps]:
        yield f"train.skip_steps: the run ends at step {total_steps}, before {min(unreached)}."
    yield from _doubts_about_profile(config, total_steps)


def doubts_about_repeats(config: Config, sources: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """`sources` has each one's name and epochs at the run's end."""
    if config.train.epochs and not config.dataset.weights_at(1):
        return  # Each source is read as often as was asked for.
    if often := [
        f"{each['name']} ({each['epochs']:,.1f} epochs)"
        for each in sources
        if each["epochs"] > MOST_EPOCHS
    ]:
        yield (
            f"dataset: the run reads {first_few(often)} more than {MOST_EPOCHS} times, and a model "
            "learns little from further repeats. Add data, lower a weight, or shorten the run."
        )


def _doubts_about_profile(config: Config, total_steps: int) -> Iterator[str]:
    """No refusals, because a run may be resumed with more steps, or on fewer ranks."""
    if (profile := config.logging.profile) is None:
        return
    end, ends = total_steps, "ends"
    if (stop := config.train.stop_after_steps) is not None and stop < min(total_steps, profile[0]):
        end, ends = stop, "stops"
    if profile[1] > end:
        lost = "nothing is traced" if profile[0] > end else f"the trace ends before {profile[1]}"
        yield f"logging.profile: the run {ends} at step {end}, so {lost}."
    ranks = config.parallel.world_size
    if absent := [each for each in config.logging.profiled_ranks(ranks) if each >= ranks]:
        yield f"logging.profile_ranks: the last rank is {ranks - 1}, so {absent} get no trace."
