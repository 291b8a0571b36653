"""Rules for nodes and pipeline stages."""

import re

from launcher.migrate.draft import Migration, Missing, first_missing

_MOST_STAGES = 10_000
_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_AS_LAYERS = ("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split")


def fill_nodes(draft: Migration) -> None:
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
