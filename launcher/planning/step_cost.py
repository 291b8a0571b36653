"""A rough cost of a step in a layout, in FLOPs, with traffic at the FLOPs that it holds up.

It ranks layouts, and predicts no time: the ratios below are assumed.
"""

import math

from launcher.families.blocks.attention import key_head_copies
from launcher.families.blocks.base import FP32
from launcher.families.blocks.experts import ExpertsBlock
from launcher.families.description import Layer
from launcher.options.parallel import ParallelOptions
from launcher.planning.flops import FP8_SPEEDUP, layer_flops, layer_fp8_flops, output_flops
from launcher.planning.memory import Memory, micro_batches
from launcher.planning.stages import layers_of_stages
from launcher.schema import Config

# A device that computes 400 TFLOP/s. It moves 2.5 TB/s in its memory, 200 GB/s within its node, and
# 40 GB/s beyond it.
FLOPS_PER_BYTE_IN_MEMORY = 160
FLOPS_PER_BYTE_IN_NODE = 2_000
FLOPS_PER_BYTE_BETWEEN_NODES = 10_000
# Under optimizer.offload, a rank's share of the host reads and writes its state at 40 GB/s.
FLOPS_PER_BYTE_ON_HOST = 10_000
# A second forward pass adds a third to the arithmetic, and a half to the traffic.
RECOMPUTED_FLOPS, RECOMPUTED_TRAFFIC = 4 / 3, 3 / 2
# Each time that tensor or context ranks halve a layer's work, its kernels get less efficient.
COST_OF_HALVING = 1.05
# Each time that interleaving halves the chunks, a stage waits more often for its neighbours.
COST_OF_HALVING_CHUNKS = 1.02
# Of the replicas' traffic under overlap: the last bucket, and what slows the arithmetic beside it.
NEVER_HIDDEN = 0.2


def layer_costs(config: Config, value_bytes: int) -> list[int]:
    """What each layer costs for a token, over all ranks. The last has all that follows it too."""
    description, costs = config.description, _cost_of_each_kind(config, value_bytes)
    by_layer = [costs[layer] for layer in description.layers]
    by_layer[-1] += sum(costs[layer] for layer in description.mtp_layers)
    by_layer[-1] += output_flops(description)
    return by_layer


def step_cost(config: Config, memory: Memory, value_bytes: int) -> float:
    """On one rank. `memory` is that of its fullest rank."""
    parallel, hidden = config.parallel, config.model.hidden_size
    chunks = parallel.virtual_pipeline
    slowest = _slowest_stage(config, value_bytes) * COST_OF_HALVING_CHUNKS ** math.log2(chunks)
    if parallel.pipeline > 1:  # a chunk sends its output on, and its input's gradient back
        passed_on = 2 * chunks * hidden * value_bytes
        slowest += passed_on * _flops_per_byte(parallel, parallel.world_size)
    tokens = config.train.micro_batch_size * config.tokens_in_row
    turns = micro_batches(config) + (parallel.pipeline - 1) / chunks
    pieces = parallel.tensor * parallel.context
    turn = tokens * slowest / pieces * COST_OF_HALVING ** math.log2(pieces)
    # However few tokens it has, a micro-batch reads the weights twice and adds to the gradients.
    turn += 2 * (memory.parts["weights"] + memory.parts["gradients"]) * FLOPS_PER_BYTE_IN_MEMORY
    on_host = 2 * sum(memory.offloaded.values()) * FLOPS_PER_BYTE_ON_HOST
    return turns * turn + _replicas_traffic(parallel, memory, value_bytes, turn) + on_host


def _replicas_traffic(
    parallel: ParallelOptions, memory: Memory, value_bytes: int, turn: float
) -> float:
    """They reduce gradients, and gather updated weights. `turn` is a micro-batch's cost."""
    replicas = parallel.data_parallel * parallel.context
    sent = memory.parts["gradients"] * (1 - 1 / replicas)
    reducing = sent * _flops_per_byte(parallel, parallel.tensor * replicas)
    gathering = reducing * value_bytes / FP32
    # Only the last backward can hide the one, and only the first forward the other.
    if parallel.overlap_grad_reduce:
        reducing = max(NEVER_HIDDEN * reducing, reducing - turn * 2 / 3)
    if parallel.overlap_param_gather:
        gathering = max(NEVER_HIDDEN * gathering, gathering - turn / 3)
    return reducing + gathering


def _slowest_stage(config: Config, value_bytes: int) -> int:
    costs = _cost_of_each_kind(config, value_bytes)
    by_stage = [sum(costs[layer] for layer in layers) for layers in layers_of_stages(config)]
    by_stage[-1] += output_flops(config.description)
    return max(by_stage)


def _cost_of_each_kind(config: Config, value_bytes: int) -> dict[Layer, int]:
    kinds = set(config.description.all_layers)
    return {layer: _layer_cost(config, layer, value_bytes) for layer in kinds}


def _layer_cost(config: Config, layer: Layer, value_bytes: int) -> int:
    flops = layer_flops(layer, config.dataset.seq_length)
    flops -= layer_fp8_flops(config, layer) * (1 - 1 / FP8_SPEEDUP)
    traffic = value_bytes * (_stream_traffic(config, layer) + _context_traffic(config))
    if config.train.recompute == "full":
        return round(RECOMPUTED_FLOPS * flops + RECOMPUTED_TRAFFIC * traffic)
    return round(flops + traffic)


def _stream_traffic(config: Config, layer: Layer) -> float:
    """Between tensor ranks, and between expert ranks, if a value had one byte."""
    parallel, mlp = config.parallel, layer.blocks.get("mlp")
    # Attention and the MLP each take one copy of a token, and a mixture one for each expert.
    copies, routed = 2, 0
    if isinstance(mlp, ExpertsBlock):
        copies, routed = 1 + mlp.top_k + (mlp.shared_inner_size is not None), mlp.top_k
    to_tensor_ranks = copies * (parallel.tensor - 1) * FLOPS_PER_BYTE_IN_NODE
    in_node = min(parallel.expert, parallel.nproc // parallel.tensor)
    to_experts = (in_node - 1) * FLOPS_PER_BYTE_IN_NODE
    to_experts += (parallel.expert - in_node) * FLOPS_PER_BYTE_BETWEEN_NODES
    # There and back, in forward and in backward.
    return 4 * config.model.hidden_size * (to_tensor_ranks + routed * to_experts / parallel.expert)


def _context_traffic(config: Config) -> float:
    """What attention sends to other context ranks. As many gradients come back."""
    model, parallel = config.model, config.parallel
    latent = model.latent_attention
    value_size = model.head_size if latent is None else latent.value_head_size
    heads_sent: float = model.num_query_groups  # to each other rank
    if parallel.exchanges_heads:  # a share of the queries and outputs too
        key_heads = model.num_query_groups * key_head_copies(model.num_query_groups, parallel)
        heads_sent = (model.num_heads + key_heads) / parallel.context
    values = 2 * (parallel.context - 1) * heads_sent * (model.head_size + value_size)
    return values * _flops_per_byte(parallel, parallel.tensor * parallel.context)


def _flops_per_byte(parallel: ParallelOptions, span: int) -> int:
    """For a group that is spread over `span` neighbouring ranks."""
    return FLOPS_PER_BYTE_IN_NODE if span <= parallel.nproc else FLOPS_PER_BYTE_BETWEEN_NODES
