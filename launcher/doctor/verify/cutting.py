"""Cuts a config down to a few layers and rows, and to layouts that one machine can run."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from launcher.errors import UserError
from launcher.families.description import LAYERS
from launcher.options.parallel import ParallelOptions
from launcher.options.train import TrainOptions
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import Config

ROWS, MICRO_BATCH = 4, 2
DISTILLED_STEPS = 4
# A layer's number in a tensor's name, ours or transformers'.
LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
# Those of `train` that are kept. The rest say how long a run lasts, or how large its batch is.
TRAIN_KEYS = ("steps", "epochs", "seed", "device", "precision", "recompute", "compile", "loss")
CHECKPOINT_KEYS = ("init_from", "init_weights", "allow_unused", "async_save")
PARALLEL_KEYS = ("timeout_minutes", "disable_gloo_group")
SHARDING = ("distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
# Two runs that draw or drop other values cannot be compared.
BY_CHANCE = {
    "model.dropout": 0.0,
    "model.attention_dropout": 0.0,
    "finetune.lora.dropout": 0.0,
    "megatron.moe_input_jitter_eps": None,
    "megatron.moe_expert_capacity_factor": None,
    "megatron.moe_pad_expert_input_to_capacity": False,
}


def layers_to_keep(config: Config, asked: int | None) -> int:
    """By default the fewest that hold each kind of layer, and that two stages can share."""
    layers, parallel = config.description.layers, config.parallel
    fewest = 2 * min(parallel.virtual_pipeline, 2) if parallel.pipeline > 1 else 1
    if (gemma := config.model.gemma4) and (gemma.shared_layers or gemma.layer_embedding_size):
        # Its shared keys are counted from the last layer, and one table has a part for each.
        fewest = config.model.num_layers
    if asked is not None:
        if not fewest <= asked <= config.model.num_layers:
            raise UserError(f"--layers: give a number from {fewest} to {config.model.num_layers}")
        return _to_a_last_layer(config, asked)
    if config.model.is_on_transformers:
        return min(config.model.num_layers, _kinds_end_by_names(config))
    with_each_kind = 1 + max(map(layers.index, set(layers)))
    return _to_a_last_layer(config, min(len(layers), max(2, fewest, with_each_kind)))


def _to_a_last_layer(config: Config, layers: int) -> int:
    """In transformers, a Gemma 4 ends in a layer of full attention."""
    model = config.model
    if model.family != "gemma4_text":
        return layers
    ends = (n for n in range(layers, model.num_layers) if model.layer_type(n - 1) == "full")
    return next(ends, model.num_layers)


def _kinds_end_by_names(config: Config) -> int:
    """transformers' layers have no description, but tensors, and often a type in config.json."""
    settings = json.loads(str(config.model.transformers_config))
    types = settings.get("text_config", settings).get("layer_types") or ()
    tensors: dict[int, set[str]] = defaultdict(set)
    for name in config.description.tensors:
        if found := LAYER.search(name):
            tensors[int(found[1])].add(name[found.end() :])
    kinds = [(tensors[n], types[n : n + 1]) for n in range(config.model.num_layers)]
    return max(2, 1 + max(map(kinds.index, kinds)))


def one_rank_values(config: Config, typed: Values, layers: int, folder: str | None) -> Values:
    """The run on one rank, with nothing to log to. `folder` holds `model.path`'s first layers."""
    values, filled = dict(typed), config.model_dump(mode="json")
    for section, kept in (
        ("train", TRAIN_KEYS),
        ("checkpoint", CHECKPOINT_KEYS),
        ("parallel", PARALLEL_KEYS),
        ("logging", ()),
    ):
        values[section] = {key: filled[section][key] for key in kept}
    values.pop("run_dir", None)
    values |= {"tokenizer": filled["tokenizer"], "megatron": filled["megatron"]}
    model = filled["model"]
    if config.model.is_on_transformers and folder is not None:
        model = dict(typed["model"])
    elif layers < config.model.num_layers:
        model["num_layers"] = layers
        for pattern in ("layer_types", "rope_layers"):
            model[pattern] = model[pattern] and model[pattern][:layers]
        for section, key in ("moe", "dense_layers"), ("indexer", "shared_layers"):
            if model[section]:
                model[section][key] = [number for number in model[section][key] if number < layers]
        if config.checkpoint.init_from is not None:
            later = "|".join(map(str, range(layers, config.model.num_layers)))
            unused = [*(config.checkpoint.allow_unused or ()), rf"^{LAYERS}\.({later})\."]
            values["checkpoint"]["allow_unused"] = unused
    values["model"] = model | ({} if folder is None else {"path": folder})
    if layers < config.model.num_layers:
        values = with_keys(values, _patterns_for_first_layers(config, layers))
        if (lora := filled["finetune"]["lora"]) and lora["adapter"]:
            # It has all layers, so new adapters of its form stand in.
            values = with_keys(values, {"finetune.lora": lora | {"adapter": None}})
        if key := replaced_reference(config, layers):
            values = with_keys(values, {key: None})
    if config.finetune.teacher is not None:
        # Or the teacher would pass over the whole run's data.
        values["train"] |= {"steps": DISTILLED_STEPS, "epochs": None}
        values["schedule"] = {"name": "const", "warmup_steps": 0}
    micro_batch = min(config.train.micro_batch_size, MICRO_BATCH)
    return with_keys(
        values,
        {
            "train.global_batch_size": ROWS,
            "train.micro_batch_size": micro_batch,
            "train.eval_batches": 0,
            **{
                f"train.{key}": getattr(TrainOptions(), key)
                for key in ("tasks", "early_stop", *config.train.task_keys)
            },
            "dataset.seq_length": config.dataset.seq_length,
        },
    )


def _patterns_for_first_layers(config: Config, layers: int) -> Values:
    """Without the optimizer's patterns that act on later layers alone, which a run would refuse."""
    options, kept, later = config.optimizer, list[str](), list[str]()
    for name, tensor in config.description.tensors.items():
        if tensor.is_trained(config.finetune.lora):
            is_later = (found := LAYER.search(name)) and int(found[1]) >= layers
            (later if is_later else kept).append(name)
    of_kept, of_later = (list(map(options.group_of, names)) for names in (kept, later))
    groups = [each for each in options.groups if each in of_kept or each not in of_later]
    keys: Values = {"optimizer.groups": [each.model_dump(mode="json") for each in groups]}
    for key in options.exclusions():
        keys[f"optimizer.{key}"] = [
            pattern
            for pattern in getattr(options, key)
            if any(map(re.compile(pattern).search, kept))
            or not any(map(re.compile(pattern).search, later))
        ]
    return keys


def replaced_reference(config: Config, layers: int) -> str:
    """The key of a frozen model that has all layers, and so gives way to the first weights."""
    frozen = None if config.finetune.teacher else config.finetune.frozen
    return frozen.key if frozen and frozen.path and layers < config.model.num_layers else ""


def without_chance(config: Config) -> Values:
    values = config.model_dump(mode="json")
    return {key: value for key, value in BY_CHANCE.items() if get_key(values, key)}


def _least_factor(number: int) -> int:
    return next(factor for factor in count(2) if number % factor == 0)


def _splits(parallel: ParallelOptions, layers: int) -> Iterator[tuple[str, Values]]:
    """Each kind of parallelism in the config, on the fewest ranks that its shape allows."""
    if parallel.data_parallel > 1:
        yield "data", {key: getattr(parallel, key) for key in SHARDING}
    if parallel.tensor > 1:
        yield "tensor", {"tensor": _least_factor(parallel.tensor), "sequence": parallel.sequence}
    if parallel.pipeline > 1:
        stages = [layers - layers // 2, layers // 2]
        chunks = min(parallel.virtual_pipeline, 2)
        yield "pipeline", {"pipeline": 2, "virtual_pipeline": chunks, "layers_per_stage": stages}
    if parallel.context > 1:
        ranks = _least_factor(parallel.context)
        yield "context", {"context": ranks, "context_algorithm": parallel.context_algorithm}
    if parallel.expert > 1:
        yield "expert", {"expert": _least_factor(parallel.expert)}


def layouts(parallel: ParallelOptions, layers: int) -> dict[str, Values]:
    """The keys of each kind alone, and of all together."""
    kinds = dict(_splits(parallel, layers))
    if len(kinds) > 1:
        kinds["together"] = {key: value for each in kinds.values() for key, value in each.items()}
    return {name: _with_ranks(keys) for name, keys in kinds.items()}


def _with_ranks(keys: Values) -> Values:
    context = keys.get("context", 1)
    # The experts are split over the data and context ranks.
    replicas = math.lcm(
        2 if SHARDING[0] in keys else 1, math.lcm(keys.get("expert", 1), context) // context
    )
    ranks = replicas * context * keys.get("tensor", 1) * keys.get("pipeline", 1)
    return {f"parallel.{key}": value for key, value in (keys | {"nproc": ranks}).items()}
