"""The ways to lay a run over its ranks that fit a device's memory."""

import heapq
import math
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from launcher.planning.memory import Memory, bytes_of_value, micro_batches, stage_memories
from launcher.planning.stages import balanced_shares, slowest_stage
from launcher.planning.step_cost import layer_costs, step_cost
from launcher.planning.teacher import teacher_if_readable
from launcher.rules import RULES
from launcher.rules.draft import Draft
from launcher.rules.fp8 import unfit_widths
from launcher.rules.layout import attention_heads
from launcher.schema import Config

# The rest is left to the driver, communication buffers and fragmentation.
USABLE_SHARE = 0.9
MOST_LAYOUTS = 20
# Equal stages are simpler, so uneven ones must be this many times as fast.
UNEVEN_STAGES_GAIN = 1.05
INTERLEAVED_CHUNKS = (2, 4)


@dataclass(frozen=True)
class FittingLayout:
    """A config in a layout that fits, and the memory of its fullest rank."""

    config: Config
    memory_bytes: int
    step_cost: float

    @property
    def overrides(self) -> list[str]:
        """What to add to the command line, after its other overrides."""
        parallel = self.config.parallel
        keys = ["nproc", "tensor", "pipeline", "virtual_pipeline", "context", "context_algorithm"]
        keys += ["expert", "sequence", "distributed_optimizer"]
        keys += ["overlap_grad_reduce", "overlap_param_gather"]
        stages = parallel.layers_per_stage
        return [
            *(f"parallel.{key}={str(getattr(parallel, key)).lower()}" for key in keys),
            f"parallel.layers_per_stage={str(list(stages)).replace(' ', '') if stages else 'null'}",
            *(
                f"train.{key}={getattr(self.config.train, key)}"
                for key in ("global_batch_size", "micro_batch_size", "recompute")
            ),
            *["optimizer.offload=true"] * self.config.optimizer.offload,
        ]


def pipeline_idle_share(config: Config) -> float:
    """The share of a step that a stage waits while the pipeline fills and drains."""
    bubble = (config.parallel.pipeline - 1) / config.parallel.virtual_pipeline
    return bubble / (bubble + micro_batches(config))


def fitting_layouts(
    config: Config, device: str, precision: str, device_bytes: int
) -> list[FittingLayout]:
    """The likely fastest layouts of the same ranks and global batch, in that order.

    Those that need optimizer.offload come after all others, as the host's memory is unknown.
    """
    splits = [split | _overlap(config, split, device) for split in _splits(config)]
    layouts = _fastest_layouts(config, device, precision, device_bytes, splits)
    if device == "cpu" or config.optimizer.offload or len(layouts) == MOST_LAYOUTS:
        return layouts
    fitted = [_ranks_of(vars(layout.config.parallel)) for layout in layouts]
    others = [split for split in splits if _ranks_of(split) not in fitted]
    optimizer = config.optimizer.model_copy(update={"offload": True})
    offloaded = config.model_copy(update={"optimizer": optimizer})
    layouts += _fastest_layouts(offloaded, device, precision, device_bytes, others)
    return layouts[:MOST_LAYOUTS]


def _ranks_of(split: dict[str, Any]) -> list[int]:
    return [split[key] for key in ("tensor", "pipeline", "context", "expert")]


def _fastest_layouts(
    config: Config, device: str, precision: str, device_bytes: int, splits: list[dict[str, Any]]
) -> list[FittingLayout]:
    # Each split's first variant that fits, with its further ones.
    queue: list[tuple[FittingLayout, Iterator[FittingLayout]]] = []

    def enqueue(variants: Iterator[FittingLayout]) -> None:
        if layout := next(variants, None):
            insort(queue, (layout, variants), key=lambda entry: entry[0].step_cost)

    budget = USABLE_SHARE * device_bytes
    for split in splits:
        ways = (
            _fitting_variants(
                config,
                split | {"context_algorithm": name, "virtual_pipeline": chunks},
                device,
                precision,
                budget,
            )
            for name in _context_algorithms(config, split)
            for chunks in _chunk_counts(config, split, device)
        )
        enqueue(iter(heapq.merge(*ways, key=lambda layout: layout.step_cost)))
    # The rules take longest, so they see only what would be listed.
    layouts: list[FittingLayout] = []
    has_teacher = teacher_if_readable(config, device, precision) is not None
    while queue and len(layouts) < MOST_LAYOUTS:
        layout, further = queue.pop(0)
        valid, needed = _validated(layout.config), layout.memory_bytes
        if valid and has_teacher:
            teacher = teacher_if_readable(valid, device, precision)
            valid = valid if teacher and teacher.memory.total <= budget else None
            needed = max(needed, teacher.memory.total if teacher else 0)
        if valid:
            layouts.append(replace(layout, config=valid, memory_bytes=needed))
        else:
            enqueue(further)
    return layouts


def _context_algorithms(config: Config, split: dict[str, Any]) -> list[str]:
    """Those that the split can have. Of two that cost the same, the first is taken."""
    shares, heads = split["tensor"] * split["context"], attention_heads(config.description.blocks())
    can_share_heads = split["context"] > 1 and all(count % shares == 0 for count in heads)
    return ["all_gather", "all_to_all"] if can_share_heads else ["all_gather"]


def _chunk_counts(config: Config, split: dict[str, Any], device: str) -> list[int]:
    """The values of `virtual_pipeline` to try."""
    # Interleaved stages would pad samples of varying length to the step's longest.
    if device == "cpu" or split["pipeline"] == 1 or config.finetune.variable_seq_lengths:
        return [1]
    return [1, *INTERLEAVED_CHUNKS]


def _overlap(config: Config, split: dict[str, Any], device: str) -> dict[str, bool]:
    """Empty where the user's choice stands."""
    # A CPU's cores do the sending too. A user's code may leave a weight without a gradient.
    if device == "cpu" or config.may_have_users_layers or config.train.loss:
        return {}
    has_replicas = config.parallel.world_size > split["tensor"] * split["pipeline"]
    gathers = not config.model.is_on_transformers
    return {"overlap_grad_reduce": True, "overlap_param_gather": gathers} if has_replicas else {}


def _fitting_variants(
    config: Config, split: dict[str, Any], device: str, precision: str, budget: float
) -> Iterator[FittingLayout]:
    value_bytes = bytes_of_value(precision)
    for variant in _variants(config, split, value_bytes):
        if memory := _memory_within(budget, variant, device, precision):
            yield FittingLayout(variant, memory.total, step_cost(variant, memory, value_bytes))


def _memory_within(budget: float, config: Config, device: str, precision: str) -> Memory | None:
    """That of the fullest rank, or None as soon as a stage is over the budget."""
    stages = []
    for memory in stage_memories(config, device, precision):
        if memory.total > budget:
            return None
        stages.append(memory)
    return max(stages, key=lambda memory: memory.total)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _splits(config: Config) -> Iterator[dict[str, Any]]:
    model, parallel = config.model, config.parallel
    layers, ranks = model.num_layers, parallel.world_size
    # Tensor ranks talk at every layer, so they stay on one node.
    sizes = [size for block in config.description.blocks() for size in block.split_sizes().values()]
    tensors = _divisors(math.gcd(*sizes, parallel.nproc))
    if config.train.precision == "fp8":
        tensors = [
            count for count in tensors if not unfit_widths(config.description.blocks(), count)
        ]
    experts = _divisors(model.moe.num_experts) if model.moe else [1]
    contexts = _divisors(math.gcd(ranks, config.dataset.seq_length))
    for tensor, pipeline, context, expert in product(tensors, _divisors(ranks), contexts, experts):
        if pipeline > layers or ranks % (tensor * pipeline * math.lcm(context, expert)):
            continue
        yield {
            "tensor": tensor,
            "pipeline": pipeline,
            "context": context,
            "expert": expert,
            "sequence": tensor > 1,
            "layers_per_stage": None,
            "distributed_optimizer": ranks > tensor * pipeline or parallel.overlap_param_gather,
        }


def _variants(config: Config, split: dict[str, Any], value_bytes: int) -> Iterator[Config]:
    """One split with ever less memory: a smaller micro-batch first, then recompute."""
    parallel = config.parallel.model_copy(update=split)
    batch_sizes = config.train.batch_sizes
    rows, left_over = divmod(batch_sizes.common_divisor, parallel.data_parallel)
    if left_over:
        return
    fewest_rows = min(batch_sizes.sizes) // parallel.data_parallel
    largest = max(1, min(config.train.micro_batch_size, fewest_rows // parallel.pipeline))
    sizes = [size for size in reversed(_divisors(rows)) if size <= largest]
    if parallel.virtual_pipeline > 1:  # micro-batches go in groups, one for each stage
        sizes = [size for size in sizes if rows % (size * parallel.pipeline) == 0]
    share = config.model.num_layers // parallel.pipeline
    cuts = [
        cut
        for cut in _stage_cuts(config.model_copy(update={"parallel": parallel}), value_bytes)
        if (
            min(cut) >= parallel.virtual_pipeline if cut else share % parallel.virtual_pipeline == 0
        )
    ]
    for recompute, size, cut in product(
        dict.fromkeys((config.train.recompute, "full")), sizes, cuts
    ):
        train = config.train.model_copy(update={"recompute": recompute, "micro_batch_size": size})
        staged = parallel.model_copy(update={"layers_per_stage": cut})
        yield config.model_copy(update={"parallel": staged, "train": train})


def _stage_cuts(config: Config, value_bytes: int) -> list[tuple[int, ...] | None]:
    """The values of `layers_per_stage` to try. Equal stages may fit where faster ones do not."""
    costs, stages = layer_costs(config, value_bytes), config.parallel.pipeline
    balanced = balanced_shares(costs, stages)
    share, spare = divmod(len(costs), stages)
    if spare:
        return [balanced]
    gain = slowest_stage(costs, [share] * stages) / slowest_stage(costs, balanced)
    return [balanced, None] if gain > UNEVEN_STAGES_GAIN else [None]


def _validated(config: Config) -> Config | None:
    draft = Draft(vars(config), problems=[])
    # Context parallelism may turn this on, which a value already filled in would forbid.
    draft.set("finetune.variable_seq_lengths", config.finetune.variable_seq_lengths or None)
    draft.apply(RULES)
    if draft.problems:
        return None
    return config.model_copy(update={name: getattr(draft, name) for name in vars(config)})
