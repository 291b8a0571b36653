"""The memory of the fullest rank, from the config alone. No torch.

Weights, gradients and optimizer state are counted. Activations are modelled, in activations.py.
"""

import math
from dataclasses import dataclass

from launcher.planning.activation_memory import (
    FP32,
    kernel_costs,
    layer_activations,
    local_vocabulary,
    loss_workspace,
    table_gradient,
)
from launcher.schema import Config
from launcher.shapes import Shapes, is_adapter, known_size, layer_shapes, mlp_shapes

SPLIT_OVER_TENSOR_RANKS = (
    *("linear_qkv.weight", "linear_qkv.bias", "linear_qkv.lora_b"),
    *("linear_fc1.weight", "linear_fc1.bias", "linear_fc1.lora_b"),
    *("linear_proj.weight", "linear_proj.lora_a", "linear_fc2.weight", "linear_fc2.lora_a"),
)
# As BUCKET_SIZE in optim/kernels/multi_tensor.py.
UPDATE_BUCKET_SIZE = 1 << 24


@dataclass(frozen=True)
class Memory:
    stage: int
    # In bytes. docs/planning.md says what each part is.
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def micro_batches(config: Config) -> int:
    """Forward passes of each rank in one step."""
    rows = (config.train.global_batch_size or 1) // config.parallel.data_parallel
    return rows // (config.train.micro_batch_size or 1)


def stage_layers(config: Config) -> tuple[int, ...]:
    stages = config.parallel.pipeline
    share = known_size(config.model, "num_layers") // stages
    return config.parallel.layers_per_stage or (share,) * stages


def estimate_memory(config: Config, device: str, precision: str) -> Memory:
    layers = stage_layers(config)
    # Of the middle stages with as many layers, the earliest holds the most micro-batches.
    middle = {count: stage for stage, count in reversed(list(enumerate(layers))[1:])}
    stages = sorted({0, *middle.values(), len(layers) - 1})
    estimates = [stage_memory(config, stage, device, precision) for stage in stages]
    return max(estimates, key=lambda memory: memory.total)


def stage_memory(config: Config, stage: int, device: str, precision: str) -> Memory:
    value_bytes = FP32 if precision == "fp32" else 2
    lasting = _state(config, stage, value_bytes)
    passing = _passing(config, stage, device, value_bytes)
    if device == "npu":
        # With no fused kernel, the update has two temporaries. The activations are freed by then.
        update = 2 * min(lasting["gradients"], UPDATE_BUCKET_SIZE * FP32)
        passing["workspace"] = max(passing["workspace"], update - passing["activations"])
    return Memory(stage, lasting | passing)


def _local_elements(config: Config, shapes: Shapes) -> tuple[float, float]:
    """All elements, and the trainable ones, on one tensor rank."""
    sizes = {
        name: math.prod(shape)
        / (config.parallel.tensor if name.endswith(SPLIT_OVER_TENSOR_RANKS) else 1)
        for name, shape in shapes.items()
    }
    lora = config.finetune.lora
    return sum(sizes.values()), sum(n for name, n in sizes.items() if not lora or is_adapter(name))


def _state(config: Config, stage: int, value_bytes: int) -> dict[str, int]:
    model, parallel, lora = config.model, config.parallel, config.finetune.lora
    hidden, layers = known_size(model, "hidden_size"), stage_layers(config)[stage]
    first, last = stage == 0, stage == parallel.pipeline - 1

    # The last stage keeps its own copy of a tied embedding.
    tables = 1 if first and last and model.tie_embeddings else first + last
    ends = tables * local_vocabulary(config) * hidden
    if first and model.position_embedding == "learned":
        ends += known_size(model, "max_positions") * hidden
    if last:
        ends += hidden * (2 if model.normalization == "layernorm" else 1)

    layer_all, layer_trained = _local_elements(config, layer_shapes(model, lora))
    mlp_all, mlp_trained = _local_elements(config, mlp_shapes(model, lora))
    mlps = layers * (model.moe.num_experts // parallel.expert if model.moe else 1)
    elements = ends + layers * layer_all + mlps * mlp_all
    trained_outside_mlps = (0 if lora else ends) + layers * layer_trained
    trained = updated = trained_outside_mlps + mlps * mlp_trained
    if parallel.distributed_optimizer:
        replicas = parallel.data_parallel * parallel.context
        updated = (trained_outside_mlps + mlps * mlp_trained * parallel.expert) / replicas

    has_ema = config.optimizer.has_ema
    parts = {
        "weights": elements * value_bytes,
        "gradients": trained * FP32,
        "master_weights": updated * FP32 * (value_bytes != FP32),
        "optimizer": updated * FP32 * (len(config.optimizer.state_keys()) - has_ema),
        "ema": updated * FP32 * has_ema,
    }
    return {name: round(size) for name, size in parts.items()}


def _micro_batches_in_flight(config: Config, stage: int) -> float:
    """How many of this stage's whole forward passes wait for their backward, at most."""
    stages, chunks = config.parallel.pipeline, config.parallel.virtual_pipeline
    if chunks == 1:
        return min(stages - stage, micro_batches(config))
    warm_up_chunks = 2 * (stages - stage - 1) + (chunks - 1) * stages
    return min((warm_up_chunks + 1) / chunks, micro_batches(config))


def _passing(config: Config, stage: int, device: str, value_bytes: int) -> dict[str, int]:
    """What lives only during a step."""
    parallel, hidden = config.parallel, known_size(config.model, "hidden_size")
    rows, width = config.train.micro_batch_size or 1, config.dataset.seq_length or 1
    tokens = rows * width / parallel.context
    layer = layer_activations(config, device, value_bytes)
    whole_layer = kept = sum(layer.values())
    if config.train.recompute == "full":
        kept = hidden * value_bytes / (parallel.tensor if parallel.sequence else 1)
    elif config.train.recompute == "selective":
        kept -= layer["attention core"]
    layers = stage_layers(config)[stage] * _micro_batches_in_flight(config, stage)
    activations = tokens * kept * layers

    # A layer's backward needs what it dropped, and gradients as large as its largest part.
    workspace = tokens * (max(0, whole_layer - kept) + max(layer.values()))
    if stage == 0:
        workspace = max(workspace, table_gradient(config, value_bytes))
    if stage == parallel.pipeline - 1:
        activations += tokens * (layer["norms"] / 2 + 2 * hidden * value_bytes)
        workspace = max(workspace, loss_workspace(config, device, value_bytes, tokens))
    costs = kernel_costs(device, value_bytes)
    holes = costs.holes_in_activations * activations + costs.holes_in_workspace * workspace
    parts = {"activations": activations, "workspace": workspace, "allocator": holes}
    return {name: round(size) for name, size in parts.items()}
