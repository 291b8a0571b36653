"""The ways to lay a run over its ranks that fit a device's memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from launcher.planning.memory import estimate_memory, micro_batches
from launcher.rules import RULES, Draft
from launcher.schema import Config

# The rest is left to the driver, communication buffers and fragmentation.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class FittingLayout:
    """A config in a layout that fits, and the memory of its fullest rank."""

    config: Config
    memory_bytes: int

    @property
    def overrides(self) -> list[str]:
        """What to add to the command line, after its other overrides."""
        parallel = self.config.parallel
        keys = ["nproc", "tensor", "pipeline", "virtual_pipeline", "context", "expert"]
        keys += ["sequence", "distributed_optimizer"]
        stages = parallel.layers_per_stage
        return [
            *(f"parallel.{key}={str(getattr(parallel, key)).lower()}" for key in keys),
            f"parallel.layers_per_stage={str(list(stages)).replace(' ', '') if stages else 'null'}",
            *(
                f"train.{key}={getattr(self.config.train, key)}"
                for key in ("global_batch_size", "micro_batch_size", "recompute")
            ),
        ]


def pipeline_idle_share(config: Config) -> float:
    """The share of a step that a stage waits while the pipeline fills and drains."""
    bubble = (config.parallel.pipeline - 1) / config.parallel.virtual_pipeline
    return bubble / (bubble + micro_batches(config))


def fitting_layouts(
    config: Config, device: str, precision: str, device_bytes: int
) -> list[FittingLayout]:
    """Layouts of the same ranks and global batch, those that split the model least first."""
    layouts = []
    for split in _splits(config):
        for variant in _variants(config, split):
            size = estimate_memory(variant, device, precision).total
            if size <= USABLE_SHARE * device_bytes:
                layouts.append(FittingLayout(variant, size))
                break
    return sorted(layouts, key=_preference)


def _preference(layout: FittingLayout) -> tuple[float, ...]:
    config, parallel = layout.config, layout.config.parallel
    return (
        # Recomputing whole layers costs about a quarter of a step, so it ranks with such idling.
        (config.train.recompute == "full") + (pipeline_idle_share(config) > 0.25),
        -parallel.data_parallel,
        parallel.context,
        parallel.expert,
        pipeline_idle_share(config),
    )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _splits(config: Config) -> Iterator[dict[str, Any]]:
    model, parallel = config.model, config.parallel
    layers, ranks = model.num_layers, parallel.world_size
    # Tensor ranks talk at every layer, so they stay on one node.
    sizes = [size for block in config.description.blocks() for size in block.split_sizes().values()]
    tensors = _divisors(math.gcd(*sizes, parallel.nproc))
    experts = _divisors(model.moe.num_experts) if model.moe else [1]
    for tensor, pipeline, context, expert in product(
        tensors, _divisors(ranks), _divisors(ranks), experts
    ):
        if pipeline > layers or ranks % (tensor * pipeline * math.lcm(context, expert)):
            continue
        yield {
            "tensor": tensor,
            "pipeline": pipeline,
            "virtual_pipeline": 1,
            "context": context,
            "expert": expert,
            "sequence": tensor > 1,
            "layers_per_stage": _uneven_stages(layers, pipeline),
            "distributed_optimizer": ranks > tensor * pipeline or parallel.overlap_param_gather,
        }


def _uneven_stages(layers: int, stages: int) -> tuple[int, ...] | None:
    share, spare = divmod(layers, stages)
    # The ends hold the embedding and the output layer, and early stages the most activations.
    takers = [*range(stages - 2, 0, -1), stages - 1][:spare]
    return tuple(share + (stage in takers) for stage in range(stages)) if spare else None


def _variants(config: Config, split: dict[str, Any]) -> Iterator[Config]:
    """One split with ever less memory: a smaller micro-batch first, then recompute."""
    parallel = config.parallel.model_copy(update=split)
    rows, left_over = divmod(config.train.global_batch_size, parallel.data_parallel)
    if left_over:
        return
    largest = max(1, min(config.train.micro_batch_size, rows // parallel.pipeline))
    sizes = [size for size in reversed(_divisors(rows)) if size <= largest]
    # Context parallelism may turn this on, which a value already filled in would forbid.
    finetune = config.finetune.model_copy(
        update={"variable_seq_lengths": config.finetune.variable_seq_lengths or None}
    )
    for recompute, size in product(dict.fromkeys((config.train.recompute, "full")), sizes):
        train = config.train.model_copy(update={"recompute": recompute, "micro_batch_size": size})
        draft = Draft({**vars(config), "parallel": parallel, "train": train}, problems=[])
        draft.finetune = finetune
        draft.apply(RULES)
        if not draft.problems:
            yield config.model_copy(update={name: getattr(draft, name) for name in vars(config)})
