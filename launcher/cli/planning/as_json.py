"""A plan as the JSON of `plan --json`."""

from typing import Any

from launcher.hiding import with_hidden_variables
from launcher.planning.duration import Interval, Speed
from launcher.planning.host_memory import rank_host_bytes
from launcher.planning.layout_search import (
    FittingLayout,
    pipeline_idle_share,
)
from launcher.planning.plan import (
    Plan,
    tokenizer_origin,
    weights_origin,
)
from launcher.weights.reference import named_reference


def plan_as_json(
    plan: Plan, total_steps: int | None, speed: Speed | None, layouts: list[FittingLayout] | None
) -> dict[str, Any]:
    parallel = plan.config.parallel
    document = {
        "format_version": 1,
        "config": with_hidden_variables(plan.config.model_dump(mode="json")),
        "device": plan.device,
        "precision": plan.precision,
        "weights": weights_origin(plan.config),
        "tokenizer": tokenizer_origin(plan.config),
        "total_steps": total_steps,
        "total_tokens": None if total_steps is None else tokens_in(plan, total_steps),
        "world_size": parallel.world_size,
        "data_parallel": parallel.data_parallel,
        "micro_batches": plan.micro_batches,
        "tokens_per_step": plan.tokens_per_step,
        "peak_lr": plan.peak_lr,
        "patches": [
            {"name": patch.name, "reason": patch.reason, "targets": list(patch.targets)}
            for patch in plan.patches
        ],
        "parameters": plan.parameters,
        "trainable_parameters": plan.trainable_parameters,
        "active_parameters": plan.active_parameters,
        "nf4_parameters": plan.nf4_parameters,
        "nf4_bytes": plan.nf4_bytes,
        "flops_per_token": plan.flops_per_token,
        "fp8_flops_per_token": plan.fp8_flops_per_token,
        "memory_bytes_per_rank": plan.memory.total,
        "memory_parts": plan.memory.parts,
        "offloaded_parts": plan.memory.offloaded,
        "host_bytes_per_rank": rank_host_bytes(plan),
        "fullest_stage": plan.memory.stage,
        "time": None if speed is None else _time_as_json(plan, total_steps, speed),
        "warnings": plan.warnings,
    }
    if layouts is not None:
        document["layouts"] = [
            {
                "overrides": layout.overrides,
                "memory_bytes_per_rank": layout.memory_bytes,
                "pipeline_idle_share": pipeline_idle_share(layout.config),
            }
            for layout in layouts
        ]
    return document


def teacher_as_json(plan: Plan, total_steps: int | None, data: Any) -> dict[str, Any] | None:
    """Until the data is cached, its size on disk counts every row as new and full."""
    if (teacher := plan.teacher) is None:
        return None
    tokens = None
    if data is not None:
        from launcher.train.start.stored_tokens import stored_tokens

        tokens = stored_tokens(data)
    elif total_steps is not None:
        held_out = plan.config.train.most_evaluated_rows * plan.config.tokens_in_row
        tokens = tokens_in(plan, total_steps) + held_out
    return {
        "path": named_reference(plan.config),
        "parameters": teacher.parameters,
        "memory_bytes_per_rank": teacher.memory.total,
        "bytes_per_token": teacher.bytes_per_token,
        "bytes_on_disk": tokens and tokens * teacher.bytes_per_token,
        "is_upper_bound": data is None,
    }


def _time_as_json(plan: Plan, total_steps: int | None, speed: Speed) -> dict[str, Any]:
    seconds = None if total_steps is None else speed.seconds_for(tokens_in(plan, total_steps))
    return vars(speed) | {
        "seconds_per_step": speed.seconds_for(plan.tokens_per_step),
        "seconds": seconds,
        "device_hours": seconds and device_hours(plan, seconds),
    }


def device_hours(plan: Plan, seconds: Interval) -> Interval:
    return Interval(*(each / 3600 * plan.config.parallel.world_size for each in seconds))


def tokens_in(plan: Plan, steps: int) -> int:
    return plan.config.train.batch_sizes.rows_in(steps) * plan.config.tokens_in_row
