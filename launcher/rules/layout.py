"""Rules that fit the model and the batch to the parallel layout."""

import math
from collections.abc import Iterable

from launcher.families.blocks import AttentionBlock, Block, LatentAttentionBlock
from launcher.families.blocks.delta_net import DeltaNetBlock
from launcher.rules.draft import Draft, UndecidedError
from launcher.rules.model import described_blocks

# The default micro-batch holds at most this many tokens.
MICRO_BATCH_TOKENS = 4096
# A layout that needs more ranks on each node is advised to use more nodes.
USUAL_NODE_DEVICES = 8


def _nearest_divisors(number: int, near: int) -> str:
    divisors = [d for d in range(1, number + 1) if number % d == 0]
    below, above = [d for d in divisors if d < near], [d for d in divisors if d > near]
    return " or ".join(map(str, below[-1:] + above[:1]))


def _ranks_per_replica(draft: Draft) -> int:
    parallel = draft.parallel
    # Experts are spread over the context and data ranks.
    return parallel.tensor * parallel.pipeline * math.lcm(parallel.context, parallel.expert)


def fill_ranks(draft: Draft) -> None:
    parallel, needed = draft.parallel, _ranks_per_replica(draft)
    per_node = needed // math.gcd(needed, parallel.nnodes)
    draft.fill("parallel.nproc", per_node)
    nproc: int = draft.known("parallel.nproc")
    splits = (
        f"tensor={parallel.tensor}, pipeline={parallel.pipeline}, context={parallel.context} "
        f"and expert={parallel.expert}"
    )
    if nproc % per_node and per_node > USUAL_NODE_DEVICES and draft.train.device != "cpu":
        nodes = needed // math.gcd(needed, nproc)
        draft.refuse(
            "parallel.nproc",
            f"{nproc} rank(s) x {parallel.nnodes} node(s) is not a multiple of the {needed} ranks "
            f"that {splits} need. Use parallel.nnodes={nodes * math.ceil(parallel.nnodes / nodes)}",
        )
    else:
        draft.require_multiple("parallel.nproc", per_node, f"{splits} on {parallel.nnodes} node(s)")
    if parallel.node_rank is not None and parallel.node_rank >= parallel.nnodes:
        draft.refuse("parallel.node_rank", f"it must be below parallel.nnodes ({parallel.nnodes})")
    if parallel.overlap_param_gather and not (
        parallel.distributed_optimizer and parallel.overlap_grad_reduce
    ):
        draft.refuse(
            "parallel.overlap_param_gather",
            "it needs parallel.distributed_optimizer and parallel.overlap_grad_reduce. "
            "Turn both on, or set parallel.overlap_param_gather=false",
        )
    if parallel.sequence and parallel.tensor == 1:
        draft.refuse(
            "parallel.sequence",
            "it needs parallel.tensor above 1. Raise that, or set parallel.sequence=false",
        )
    if draft.model.moe is not None and parallel.tensor > 1:
        draft.imply("parallel.sequence", "a mixture of experts under parallel.tensor")
    draft.fill("parallel.sequence", False)


def check_model_split(draft: Draft) -> None:
    parallel, moe = draft.parallel, draft.model.moe
    if moe is None and parallel.expert > 1:
        draft.refuse("parallel.expert", "the model has no experts. Set model.moe.num_experts")
    elif moe is not None and draft.known("model.moe.num_experts") % parallel.expert:
        draft.refuse(
            "parallel.expert",
            f"{parallel.expert} does not divide model.moe.num_experts ({moe.num_experts}). "
            f"Use {_nearest_divisors(moe.num_experts, parallel.expert)}",
        )
    blocks = described_blocks(draft)
    for heads in {each.num_key_heads for each in blocks if isinstance(each, DeltaNetBlock)}:
        own_heads, left_over = divmod(heads, parallel.tensor)
        if not left_over and own_heads % parallel.context:
            draft.refuse(
                "parallel.context",
                f"{parallel.context} does not divide the delta net's {own_heads} key head(s) per "
                "tensor-parallel rank (model.delta_net.num_key_heads). Use "
                f"{_nearest_divisors(own_heads, parallel.context)}",
            )
    # Layers may differ in the size that a key stands for.
    sizes = dict.fromkeys(each for block in blocks for each in block.split_sizes().items())
    if uneven := [f"{key} ({size})" for key, size in sizes if size % parallel.tensor]:
        common = math.gcd(*(size for _, size in sizes))
        draft.refuse(
            "parallel.tensor",
            f"{parallel.tensor} does not divide {', '.join(uneven)}. "
            f"Use {_nearest_divisors(common, parallel.tensor)}",
        )


def check_context_algorithm(draft: Draft) -> None:
    parallel = draft.parallel
    if parallel.context_algorithm == "all_gather":
        return
    if parallel.context == 1:
        draft.warnings.append("parallel.context_algorithm has no effect with parallel.context=1.")
        return
    for heads in attention_heads(described_blocks(draft)):
        own_heads, left_over = divmod(heads, parallel.tensor)
        if not left_over and own_heads % parallel.context:
            whose = f"model.num_heads ({heads})"
            if parallel.tensor > 1:
                whose = f"the {own_heads} head(s) per tensor-parallel rank"
            draft.refuse(
                "parallel.context_algorithm",
                "all_to_all splits the heads over the ranks, and parallel.context "
                f"({parallel.context}) does not divide {whose}. Use all_gather, or "
                f"parallel.context={_nearest_divisors(own_heads, parallel.context)}",
            )


def attention_heads(blocks: Iterable[Block]) -> set[int]:
    """Each number of query heads that these blocks have."""
    return {
        each.num_heads for each in blocks if isinstance(each, AttentionBlock | LatentAttentionBlock)
    }


def check_stages(draft: Draft) -> None:
    parallel, layers = draft.parallel, draft.known("model.num_layers")
    stages, chunks = parallel.layers_per_stage, parallel.virtual_pipeline
    if chunks > 1 and parallel.pipeline == 1:
        draft.refuse(
            "parallel.virtual_pipeline",
            "it needs parallel.pipeline above 1. Raise that, or set parallel.virtual_pipeline=1",
        )
    elif stages is None:
        if layers % parallel.pipeline:
            draft.refuse(
                "parallel.pipeline",
                f"{parallel.pipeline} does not divide model.num_layers ({layers}). Use "
                f"{_nearest_divisors(layers, parallel.pipeline)}, or parallel.layers_per_stage",
            )
        elif (per_stage := layers // parallel.pipeline) % chunks:
            draft.refuse(
                "parallel.virtual_pipeline",
                f"{chunks} does not divide the {per_stage} layers of a stage. "
                f"Use {_nearest_divisors(per_stage, chunks)}",
            )
    elif len(stages) != parallel.pipeline or sum(stages) != layers:
        draft.refuse(
            "parallel.layers_per_stage",
            f"give {parallel.pipeline} number(s) (parallel.pipeline) that add up to {layers}",
        )
    elif min(stages) < chunks:
        draft.refuse(
            "parallel.layers_per_stage",
            f"each stage needs at least {chunks} layers, one for each chunk of "
            "parallel.virtual_pipeline",
        )


def check_row_split(draft: Draft) -> None:
    draft.require_multiple(
        "dataset.seq_length",
        draft.parallel.width_multiple,
        "2 x parallel.context if that is above 1, times parallel.tensor if parallel.sequence is on",
    )


def follow_batch_schedule(draft: Draft) -> None:
    if draft.train.batch_schedule is None:
        return
    largest = max(draft.train.batch_sizes.sizes)
    if not draft.is_open("train.global_batch_size") and draft.train.global_batch_size != largest:
        draft.refuse(
            "train.global_batch_size",
            f"train.batch_schedule gives the sizes, and its largest is {largest}, not "
            f"{draft.train.global_batch_size}. Set train.global_batch_size=null",
        )
    draft.set("train.global_batch_size", largest)


def fill_batch(draft: Draft) -> None:
    parallel, micro = draft.parallel, draft.get("train.micro_batch_size")
    if draft.known("parallel.nproc") * parallel.nnodes % _ranks_per_replica(draft):
        raise UndecidedError("parallel.nproc")
    # The interleaved schedule sends micro-batches in groups, one for each stage.
    group = parallel.pipeline if parallel.virtual_pipeline > 1 else 1
    unit = parallel.data_parallel * (micro or 1) * group
    text_default = 16 if draft.is_tiny else 32
    default = 8 if draft.known("finetune.is_instruction_dataset") else text_default
    draft.fill("train.global_batch_size", math.ceil(default / unit) * unit)
    factors = [f"{parallel.data_parallel} data-parallel rank(s)"]
    factors += [f"train.micro_batch_size {micro}"] if micro else []
    factors += [f"{group} interleaved stages"] if group > 1 else []
    sizes = draft.train.batch_sizes
    key = "train.batch_schedule" if draft.train.batch_schedule else "train.global_batch_size"
    fits = [draft.require_multiple(key, unit, " x ".join(factors), size) for size in sizes.sizes]
    if not all(fits):
        return
    rows = sizes.common_divisor // parallel.data_parallel
    fewest_rows = min(sizes.sizes) // parallel.data_parallel
    # A pipeline idles unless each stage has a micro-batch.
    tokens_in_row = draft.known("dataset.seq_length") * draft.finetune.samples_in_row
    most = min(fewest_rows // parallel.pipeline, MICRO_BATCH_TOKENS // tokens_in_row)
    fitting = [size for size in range(1, most + 1) if rows % (size * group) == 0]
    draft.fill("train.micro_batch_size", max(fitting, default=1))
