"""Rules for nodes, the splits of the model, and pipeline stages."""

import math
import re

from launcher.migrate.draft import Migration, Missing, first_missing
from launcher.migrate.layer_patterns import layer_count, shortest_period

_MOST_STAGES = 10_000
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|0\.0\.0\.0|\[?::1?\]?", re.IGNORECASE)
_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_AS_LAYERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")


def fill_splits(draft: Migration) -> None:
    values, algorithms = draft.values, ("context-parallel-algo", "cp-comm-type")
    if values.get("parallel.context", 1) == 1:
        draft.account("unneeded", "there is no context parallelism", *algorithms)
    elif draft.flag(*algorithms) in ("ulysses_cp_algo", ["a2a"]):
        draft.set("parallel.context_algorithm", "all_to_all", *algorithms)
    else:
        draft.account("unneeded", "all_gather computes the same as a ring", *algorithms)
    flag = "expert-tensor-parallel-size"
    draft.account("unneeded", "the tensor ranks split each expert", flag)
    tensor, expert = (values.get(f"parallel.{key}", 1) for key in ("tensor", "expert"))
    own = draft.flag(flag, default=tensor)
    if not first_missing(tensor, expert, own) and 0 < own < tensor and expert > 1:
        # Ours are always split like the rest, so fewer groups leave each rank the same share.
        draft.set("parallel.expert", expert // math.gcd(expert, tensor // own), flag)
        draft.comments["parallel.expert"] = f"was {expert}, but parallel.tensor splits each expert"


def _ask_for_nodes(draft: Migration) -> None:
    """A count that cannot hold the layout is a placeholder, or the default of a variable."""
    names = ("nproc", "tensor", "pipeline", "context", "expert")
    sizes = [draft.values.get(f"parallel.{name}", 1) for name in names]
    if "parallel.nproc" not in draft.values or first_missing(*sizes) or min(sizes) < 1:
        return
    per_node, tensor, pipeline, context, expert = sizes
    ranks = tensor * pipeline * math.lcm(context, expert)
    fewest, given = ranks // math.gcd(ranks, per_node), draft.values.get("parallel.nnodes", 1)
    if not isinstance(given, Missing) and (given % fewest == 0 or given * per_node >= ranks):
        return
    was = given.why if isinstance(given, Missing) else f"the script has {given}"
    need = f"; the layout needs a multiple of {fewest}" if fewest > 1 else ""
    draft.values["parallel.nnodes"] = Missing(was + need)
    draft.stand_ins["parallel.nnodes"] = fewest


def is_loopback(address: object) -> bool:
    return isinstance(address, str) and bool(_LOOPBACK.fullmatch(address))


def fill_nodes(draft: Migration) -> None:
    _ask_for_nodes(draft)
    endpoint = draft.flag("rdzv-endpoint")
    if isinstance(endpoint, str) and (match := re.fullmatch(r"(.*):([0-9]{1,5})", endpoint)):
        endpoint = match[1]
        draft.set("parallel.master_port", int(match[2]))
    if endpoint is not None:
        draft.set("parallel.master_addr", endpoint, "rdzv-endpoint")
    if draft.values.get("parallel.nnodes", 1) == 1:
        draft.drop("one node needs no address", "parallel.master_", "parallel.node_rank.")
    elif isinstance(draft.values.get("parallel.node_rank"), int):
        draft.comments["parallel.node_rank"] = "override it on each other node"
    if is_loopback(address := draft.values.get("parallel.master_addr")):
        # On every node it would name that node itself.
        if isinstance(draft.values["parallel.nnodes"], Missing):
            draft.drop(f"several nodes cannot meet at {address}", "parallel.master_addr.")
        else:
            draft.values["parallel.master_addr"] = Missing(f"was {address}; give node 0's address")
    if draft.values.get("parallel.tensor", 1) == 1:
        draft.drop("it did nothing without tensor parallelism", "parallel.sequence.")


def fill_stages(draft: Migration) -> None:
    layers = draft.values.get("model.num_layers", Missing("the script has no --num-layers"))
    stages = draft.values.get("parallel.pipeline", 1)
    per_chunk, listed = "num-layers-per-virtual-pipeline-stage", draft.flag("num-layer-list")
    if stages == 1:
        reason = "there is one pipeline stage"
        draft.account("unneeded", reason, per_chunk, "num-layer-list", *_ENDS, *_AS_LAYERS)
        draft.drop(reason, "parallel.virtual_pipeline.")
        return
    first, last = (int(name in draft.flags) for name in _AS_LAYERS)
    if (size := draft.flag(per_chunk)) is not None:
        chunks = first_missing(layers, stages, size)
        if chunks is None and stages * size > 0 and (layers + first + last) % (stages * size) == 0:
            chunks = (layers + first + last) // (stages * size)
        if chunks is None:
            draft.account("unsupported", "it does not divide the layers of a stage", per_chunk)
        else:
            draft.set("parallel.virtual_pipeline", chunks, per_chunk)
    if isinstance(listed, Missing):
        draft.set("parallel.layers_per_stage", listed, "num-layer-list")
    elif listed is not None:
        counts = [int(count) for count in re.findall(r"[0-9]{1,9}", listed)]
        draft.set("parallel.layers_per_stage", counts, "num-layer-list")
    elif any(name in draft.flags for name in (*_ENDS, *_AS_LAYERS)):
        ends = [draft.flag(name) for name in _ENDS]
        shares = first_missing(layers, stages, *ends) or _shares(layers, stages, ends, first, last)
        draft.set("parallel.layers_per_stage", shares, *_ENDS, *_AS_LAYERS)


def _shares(layers: int, stages: int, ends: list[int | None], first: int, last: int) -> list[int]:
    """`first` and `last` are 1 where the embedding or the loss takes the place of a layer."""
    fixed = [count for count in ends if count is not None]
    share = (layers + first + last - sum(fixed)) // max(stages - len(fixed), 1)
    middle = [share] * (min(stages, _MOST_STAGES) - 2)
    return [
        share - first if ends[0] is None else ends[0],
        *middle,
        share - last if ends[1] is None else ends[1],
    ]


def drop_noop_layers(draft: Migration) -> None:
    """MindSpeed counts empty layers among --num-layers, so that the stages have equal shares."""
    text, layers, values = draft.flag("noop-layers"), layer_count(draft), draft.values
    if text is None:
        return
    if isinstance(layers, Missing) or isinstance(text, Missing):
        draft.set("model.num_layers", Missing("--num-layers less the --noop-layers"), "noop-layers")
        return
    is_list = re.fullmatch(r"[0-9]{1,9}(, ?[0-9]{1,9})*", text)
    empty = set(map(int, text.split(","))) if is_list else {layers}
    if not empty < set(range(layers)):
        draft.account("unsupported", f"it must list some of the {layers} layers", "noop-layers")
        return
    kept = [layer for layer in range(layers) if layer not in empty]
    draft.set("model.num_layers", len(kept), "noop-layers")
    draft.comments["model.num_layers"] = f"without the {len(empty)} empty one(s)"
    for key in ("model.moe.dense_layers", "model.indexer.shared_layers"):
        if isinstance(listed := values.get(key), list):
            values[key] = [new for new, old in enumerate(kept) if old in listed]
    if isinstance(types := values.get("model.layer_types"), list):
        values["model.layer_types"] = shortest_period([types[old % len(types)] for old in kept])
    _share_out(draft, layers, kept)


def _share_out(draft: Migration, layers: int, kept: list[int]) -> None:
    """Leaves each stage the real layers that it had."""
    stages, chunks = (draft.values.get(f"parallel.{key}pipeline", 1) for key in ("", "virtual_"))
    if first_missing(stages, chunks) or not 1 < stages <= len(kept) or chunks < 1:
        return
    shares = draft.values.get("parallel.layers_per_stage", [layers // stages] * stages)
    if first_missing(shares) or sum(shares) != layers or any(n < 0 or n % chunks for n in shares):
        return
    stage_of = [
        stage for stage, share in enumerate(shares) for _ in range(share // chunks)
    ] * chunks
    shares = [sum(stage_of[layer] == stage for layer in kept) for stage in range(stages)]
    if min(shares) < chunks:  # a chunk cannot be empty
        share, rest = divmod(len(kept), stages)
        shares = [share + (stage < rest) for stage in range(stages)]
        if share < chunks:
            draft.values["parallel.virtual_pipeline"] = share
    draft.set("parallel.layers_per_stage", shares)
