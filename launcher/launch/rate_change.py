"""Tells the user what a resumed run's new length does to its learning rate."""

import math
from pathlib import Path
from typing import Any

from launcher.checkpoint.migration import StoredConfig
from launcher.errors import UserError
from launcher.optim.schedules import build_schedule
from launcher.schema import Config
from launcher.store.manifest import resumed_manifest


def describe_rate_change(
    config: Config, first_step: int, total_steps: int, steps_per_epoch: float
) -> str | None:
    if not 0 < first_step < total_steps:
        return None
    manifest = resumed_manifest(Path(str(config.run_dir)))
    if manifest.total_steps == total_steps:
        return None

    def rate(values: dict[str, Any], length: int, step: int) -> float:
        same_epoch = config.train.global_batch_size / values["train"]["global_batch_size"]
        return build_schedule(
            values["schedule"],
            lr=values["optimizer"]["lr"],
            lr_scale=values["optimizer"]["lr_scale"],
            total_steps=length,
            steps_per_epoch=steps_per_epoch * same_epoch,
            global_batch_size=values["train"]["global_batch_size"],
            batch_schedule=values["train"]["batch_schedule"],
        )(step)

    change = f"The run now has {total_steps} steps, not {manifest.total_steps}."
    values = config.model_dump(mode="json")
    try:
        before = rate(StoredConfig.of(manifest.config).values, manifest.total_steps, first_step - 1)
    except (UserError, ValueError):
        # The old schedule came from a plugin that is no longer loaded.
        return change
    after, last = (rate(values, total_steps, step) for step in (first_step, total_steps - 1))
    if math.isclose(before, after) and math.isclose(after, last):
        return f"{change} The learning rate stays at {after:.3g}."
    return (
        f"{change} The schedule is recomputed for the new length: the learning rate goes from "
        f"{before:.3g} at step {first_step} to {after:.3g} at step {first_step + 1}, and ends at "
        f"{last:.3g}."
    )
