"""The memory of the fullest rank, from the config alone. No torch.

Weights, gradients and optimizer state are counted. The rest is modelled.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.families.blocks.base import FP32
from launcher.families.description import Layer, Repeated
from launcher.families.nf4 import has_nf4_base, is_quantisable, nf4_bytes
from launcher.families.standard import StandardBlocks
from launcher.options.optimizer import OptimizerOptions
from launcher.planning.activation_memory import (
    CHUNK_ELEMENTS,
    holds_logits,
    keeping_for,
    layer_activations,
    local_vocabulary,
    loss_workspace,
    table_gradient,
)
from launcher.planning.stages import layers_of_stages
from launcher.rules.fp8 import multiplies_in_fp8
from launcher.schema import Config

# As BUCKET_SIZE in optim/kernels/multi_tensor.py.
UPDATE_BUCKET_SIZE = 1 << 24
# As ROUND_ELEMENTS in optim/matrices/assignment.py, and the batches' in exchange.py.
MATRIX_ROUND_ELEMENTS, CPU_MATRIX_BATCH_ELEMENTS = 1 << 26, 1 << 19
# Newton-Schulz holds a batch's input and output, and two squares of its shorter side.
MATRIX_TEMPORARIES = 4
# On CPU, freed memory that glibc keeps but cannot reuse, as measured shares of these two parts.
HOLES_IN_ACTIVATIONS, HOLES_IN_WORKSPACE = 0.15, 1.2
OFFLOADED_PARTS = ("master_weights", "optimizer", "ema")


@dataclass(frozen=True)
class Memory:
    """The memory of one rank of a pipeline stage."""

    stage: int
    # In bytes. docs/guides/planning.md says what each part is.
    parts: dict[str, int]
    # The parts that optimizer.offload keeps on the host. They are 0 in `parts`.
    offloaded: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def micro_batches(config: Config) -> int:
    """Forward passes of each rank in one step."""
    rows = config.train.global_batch_size // config.parallel.data_parallel
    return rows // config.train.micro_batch_size


def bytes_of_value(precision: str) -> int:
    return FP32 if precision == "fp32" else 2


def estimate_memory(config: Config, device: str, precision: str) -> Memory:
    """The memory of the fullest rank."""
    return max(stage_memories(config, device, precision), key=lambda memory: memory.total)


def stage_memories(config: Config, device: str, precision: str) -> Iterator[Memory]:
    """That of each stage which may be the fullest."""
    layers = layers_of_stages(config)
    # Of the middle stages with the same layers, the earliest holds the most micro-batches.
    middle = {tuple(layers[stage]): stage for stage in range(len(layers) - 2, 0, -1)}
    for stage in sorted({0, *middle.values(), len(layers) - 1}):
        yield _memory(config, stage, Counter(layers[stage]), device, precision)


def forward_memory(config: Config, device: str, precision: str) -> Memory:
    """That of the fullest rank of a frozen model, which keeps nothing for backward."""
    value_bytes, stages = bytes_of_value(precision), []
    tokens = config.train.micro_batch_size * config.tokens_in_row / config.parallel.context
    keeping = keeping_for(config, device, value_bytes)
    for stage, layers in enumerate(map(Counter, layers_of_stages(config))):
        weights = _state(config, stage, layers, has_master=False, value_bytes=value_bytes)[
            "weights"
        ]
        each_token = max(sum(layer_activations(config, each, keeping).values()) for each in layers)
        workspace = tokens * each_token
        if stage == config.parallel.pipeline - 1:
            logits = min(tokens * local_vocabulary(config), CHUNK_ELEMENTS[device])
            workspace = max(workspace, logits * (value_bytes + FP32))
        stages.append(Memory(stage, {"weights": weights, "workspace": round(workspace)}, {}))
    return max(stages, key=lambda memory: memory.total)


def _memory(
    config: Config, stage: int, layers: Counter[Layer], device: str, precision: str
) -> Memory:
    value_bytes = bytes_of_value(precision)
    offloads = config.optimizer.offload and device != "cpu"
    lasting = _state(
        config, stage, layers, has_master=offloads or value_bytes != FP32, value_bytes=value_bytes
    )
    offloaded = {part: lasting[part] for part in OFFLOADED_PARTS} if offloads else {}
    passing = _passing(config, stage, layers, device, value_bytes)
    if precision == "fp8":
        passing |= _fp8_parts(config, layers, passing["workspace"])
    update = _matrix_workspace(config, stage, layers, device, precision)
    if device == "npu" and not offloads:
        # With no fused kernel, the update has two temporaries.
        update = max(update, 2 * min(lasting["gradients"], UPDATE_BUCKET_SIZE * FP32))
    # The activations are freed by then.
    passing["workspace"] = max(passing["workspace"], update - passing["activations"])
    return Memory(stage, lasting | dict.fromkeys(offloaded, 0) | passing, offloaded)


def _stage_tensors(config: Config, stage: int, layers: Counter[Layer]) -> Iterator[Repeated]:
    description = config.description
    if stage == 0:
        yield from map(Repeated, description.before_layers)
    for layer, times in layers.items():
        yield from (each._replace(total=times * each.total) for each in layer.repeated_tensors)
    if stage == config.parallel.pipeline - 1:
        yield from map(Repeated, description.after_layers)
        if stage > 0 and (description.is_tied or description.mtp_layers):  # its own copy
            yield Repeated(description.embedding)


def _state(
    config: Config, stage: int, layers: Counter[Layer], has_master: bool, value_bytes: int
) -> dict[str, int]:
    parallel, has_ema = config.parallel, config.optimizer.has_ema
    weight_bytes = trained = updated = state = 0.0
    for tensor, total, _, is_expert in _stage_tensors(config, stage, layers):
        expert_ranks = parallel.expert if is_expert else 1
        elements = math.prod(tensor.local_shape(parallel.tensor)) * total / expert_ranks
        if has_nf4_base(config.finetune.lora) and is_quantisable(tensor):
            weight_bytes += nf4_bytes(tensor.local_shape(parallel.tensor)) * total / expert_ranks
        else:
            weight_bytes += elements * (FP32 if tensor.is_buffer else value_bytes)
        if tensor.is_trained(config.finetune.lora):
            replicas = parallel.data_parallel * parallel.context / expert_ranks
            trained += elements
            own = elements / replicas if parallel.distributed_optimizer else elements
            keys = config.optimizer.rule_for(tensor.for_optimizer).state_keys
            updated += own
            state += own * sum(key != "ema_params" for key in keys)

    parts = {
        "weights": weight_bytes,
        "gradients": trained * FP32,
        "master_weights": updated * FP32 * has_master,
        "optimizer": state * FP32,
        "ema": updated * FP32 * has_ema,
    }
    return {name: round(size) for name, size in parts.items()}


def _fp8_parts(config: Config, layers: Counter[Layer], workspace: int) -> dict[str, int]:
    """The weights' copies in FP8, as they are and transposed, and the workspace that FP8 needs."""
    parallel, all_weights, largest = config.parallel, 0.0, 0
    for layer, times in layers.items():
        for tensor, total, _, is_expert in layer.repeated_tensors:
            if multiplies_in_fp8(tensor):
                size = math.prod(tensor.local_shape(parallel.tensor))
                all_weights += times * size * total / (parallel.expert if is_expert else 1)
                is_whole = tensor.is_trained(config.finetune.lora) and not is_expert
                largest = max(largest, size * is_whole)
    # They are kept only for further micro-batches. A weight's gradient is made whole, then added.
    kept = 2 * all_weights * (micro_batches(config) > 1)
    return {"fp8_weights": round(kept), "workspace": workspace + largest * FP32}


def _stack_workspace(config: Config, layer: Layer, value_bytes: int) -> float:
    """A grouped matmul's temporaries, each the size of one weight of all the rank's experts."""
    parallel, largest = config.parallel, 0.0
    for tensor, total, _, is_expert in layer.repeated_tensors:
        if is_expert:
            size = math.prod(tensor.local_shape(parallel.tensor)) * total / parallel.expert
            # The gradient is made whole, then added. FP8 casts the weight, and may widen it again.
            bytes_each = value_bytes * tensor.is_trained(config.finetune.lora)
            if config.train.precision == "fp8" and multiplies_in_fp8(tensor):
                bytes_each = 2 * value_bytes
            largest = max(largest, size * bytes_each)
    return largest


def _nf4_workspace(config: Config, layer: Layer, value_bytes: int) -> float:
    """One weight is dequantised at a time, and that of all the rank's experts together."""
    parallel = config.parallel
    sizes = [
        math.prod(tensor.local_shape(parallel.tensor))
        * (total / parallel.expert if is_expert else 1)
        for tensor, total, _, is_expert in layer.repeated_tensors
        if has_nf4_base(config.finetune.lora) and is_quantisable(tensor)
    ]
    return max(sizes, default=0) * value_bytes


def _matrix_workspace(
    config: Config, stage: int, layers: Counter[Layer], device: str, precision: str
) -> int:
    """For an optimizer of whole matrices: a round of them, and their way to and from the rank."""
    parallel, optimizer = config.parallel, config.optimizer
    if type(optimizer).rule_for is OptimizerOptions.rule_for:
        return 0
    largest = held = 0.0
    for tensor, total, _, is_expert in _stage_tensors(config, stage, layers):
        is_trained = tensor.is_trained(config.finetune.lora)
        if is_trained and optimizer.rule_for(tensor.for_optimizer).whole_matrices:
            largest = max(largest, tensor.size)
            held += tensor.size * total / parallel.tensor / (parallel.expert if is_expert else 1)
    replicas = parallel.data_parallel * parallel.context
    # Without sharding, each replica gets all of a result.
    copies = 1 if parallel.distributed_optimizer else replicas
    joined = max(largest, min(MATRIX_ROUND_ELEMENTS / copies, held / replicas))
    batch = max(largest, min(joined, CPU_MATRIX_BATCH_ELEMENTS)) if device == "cpu" else joined
    in_transit = 2 * joined * copies if parallel.world_size > 1 else 0
    elements = joined + max(MATRIX_TEMPORARIES * batch, in_transit)
    return round(elements * (FP32 if precision in ("fp32", "fp16") else 2))


def _micro_batches_in_flight(config: Config, stage: int) -> float:
    """How many of this stage's whole forward passes wait for their backward, at most."""
    stages, chunks = config.parallel.pipeline, config.parallel.virtual_pipeline
    if chunks == 1:
        return min(stages - stage, micro_batches(config))
    warm_up_chunks = 2 * (stages - stage - 1) + (chunks - 1) * stages
    return min((warm_up_chunks + 1) / chunks, micro_batches(config))


def _passing(
    config: Config, stage: int, layers: Counter[Layer], device: str, value_bytes: int
) -> dict[str, int]:
    """What lives only during a step."""
    parallel, hidden = config.parallel, config.model.hidden_size
    tokens = config.train.micro_batch_size * config.tokens_in_row / parallel.context
    keeping = keeping_for(config, device, value_bytes)
    activations = workspace = 0.0
    # A recomputed layer keeps them as a part of its input. This is the mean over the layers.
    handovers = config.description.handovers
    handed_on = sum(each.width for before in handovers for each in before) // len(handovers)
    for layer, times in layers.items():
        by_part = layer_activations(config, layer, keeping)
        whole_layer = kept = sum(by_part.values())
        if config.train.recompute == "full":
            kept = keeping.stream_width(hidden + handed_on) * value_bytes
        elif config.train.recompute == "selective":
            kept -= by_part["attention core"]
        activations += tokens * kept * times * _micro_batches_in_flight(config, stage)
        # A layer's backward needs what it dropped, and gradients as large as its largest part.
        backward = tokens * (max(0, whole_layer - kept) + max(by_part.values()))
        backward += _nf4_workspace(config, layer, value_bytes)
        workspace = max(workspace, backward + _stack_workspace(config, layer, value_bytes))
    if stage == 0:
        workspace = max(workspace, table_gradient(config, value_bytes))
    if stage == parallel.pipeline - 1:
        final_norm = StandardBlocks(config.model, config.megatron).norm().kept_bytes(keeping)
        outputs = 1 + config.model.num_mtp_layers
        activations += tokens * (sum(final_norm.values()) + 2 * outputs * hidden * value_bytes)
        if holds_logits(config):
            activations += tokens * local_vocabulary(config) * value_bytes
        workspace = max(workspace, loss_workspace(config, device, value_bytes, tokens))
    holes = HOLES_IN_ACTIVATIONS * activations + HOLES_IN_WORKSPACE * workspace
    parts = {
        "activations": activations,
        "workspace": workspace,
        "allocator": holes * (device == "cpu"),
    }
    return {name: round(size) for name, size in parts.items()}
