"""A teacher as a model of its own in the student's layout, and what it costs. No torch."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.errors import ConfigError, UserError
from launcher.files.peft import is_peft_adapter
from launcher.options.distillation import DistillOptions
from launcher.options.values import with_keys
from launcher.planning.memory import Memory, forward_memory
from launcher.schema import Config
from launcher.store.manifest import holds_run_weights

# Of a token's id, and of a log-probability, as in data/storage/teacher_store.py.
STORED_BYTES = 4
# The pass has no gradients, so it takes none of the keys that share them out.
KEPT_PARALLEL = ("nproc", "nnodes", "node_rank", "tensor", "context", "context_algorithm")


def teacher_precision(config: Config) -> Any:
    return "bf16" if config.train.precision == "fp8" else config.train.precision


def teacher_config(config: Config, path: str) -> Config:
    """A run on the student's ranks and batches, whose first weights are those at `path`."""
    assert config.finetune.distill is not None
    is_run, values = holds_run_weights(Path(path)), config.model_dump(mode="json")
    model: dict[str, Any] = {"name": "hf", "mtp": {"num_layers": 0}}
    if not is_run:
        model["adapter" if is_peft_adapter(path) else "path"] = path
    if config.finetune.distill.trust_remote_code:
        if is_run:
            raise UserError(
                "a run's folder holds no remote code. Leave finetune.distill.trust_remote_code "
                "out, or give an export of the run."
            )
        model |= {"implementation": "transformers", "trust_remote_code": True}
    alone: dict[str, Any] = {
        "plugins": values["plugins"],
        "model": model,
        "checkpoint": {"init_from": path if is_run else None},
        "dataset": values["dataset"],
        "finetune": values["finetune"] | {"name": "distill", "lora": None},
        "train": {"precision": teacher_precision(config), "compile": False},
    }
    try:
        # Its shape decides how it is laid over the ranks.
        shape = Config(**alone).model
        batch = ("device", "global_batch_size", "micro_batch_size")
        changes = {f"train.{key}": values["train"][key] for key in batch}
        changes["parallel"] = _layout(config, shape.num_layers, shape.moe is not None)
        teacher = Config(**with_keys(alone, changes))
    except ConfigError as error:
        raise UserError(error.problems[0]) from None  # The others mostly follow from it.
    return teacher


def _layout(config: Config, layers: int, has_experts: bool) -> dict[str, Any]:
    parallel = config.parallel
    share, spare = divmod(layers, parallel.pipeline)
    stages = [share + (stage < spare) for stage in range(parallel.pipeline)]
    is_even = not spare and share % parallel.virtual_pipeline == 0
    if share < parallel.virtual_pipeline:
        raise UserError(f"its {layers} layer(s) are too few for the stages of parallel.pipeline.")
    return {key: getattr(parallel, key) for key in KEPT_PARALLEL} | {
        "pipeline": parallel.pipeline,
        "virtual_pipeline": parallel.virtual_pipeline,
        "layers_per_stage": None if is_even else stages,
        "expert": parallel.expert if has_experts else 1,
        "sequence": parallel.sequence or None,
    }


def bytes_per_token(options: DistillOptions, vocab_size: int) -> int:
    """On disk, for each trained token. `vocab_size` counts the tokens that both models have."""
    if options.top_k is None:
        return STORED_BYTES * (vocab_size + 1)
    return STORED_BYTES * (2 * min(options.top_k, vocab_size) + 1)


@dataclass(frozen=True)
class TeacherPlan:
    parameters: int
    # On disk, for each trained token.
    bytes_per_token: int
    # That of the fullest rank during the teacher's pass.
    memory: Memory


def plan_teacher(config: Config, device: str, precision: str) -> TeacherPlan | None:
    """None for a run without one. Raises UserError if it cannot be read, or take this layout."""
    if (options := config.finetune.distill) is None:
        return None
    teacher = teacher_config(config, str(options.teacher))
    tensors = teacher.description.repeated_tensors()
    vocab_size = min(each.description.vocab_size for each in (config, teacher))
    return TeacherPlan(
        sum(each.tensor.size * each.total for each in tensors if not each.tensor.is_buffer),
        bytes_per_token(options, vocab_size),
        forward_memory(teacher, device, "bf16" if precision == "fp8" else precision),
    )


def teacher_if_readable(config: Config, device: str, precision: str) -> TeacherPlan | None:
    """It may be on another machine, and a resumed run can do without it."""
    with suppress(UserError):
        return plan_teacher(config, device, precision)
    return None


def with_teachers_pass(memory: Memory, teacher: TeacherPlan | None) -> Memory:
    """The teacher has left before the student is built, so only its excess counts."""
    if teacher is None:
        return memory
    excess = max(0, teacher.memory.total - memory.total)
    return replace(memory, parts=memory.parts | {"teacher_pass": excess})
