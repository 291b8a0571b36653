"""From the config to the model's description."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from launcher.errors import UserError
from launcher.families.description import EMBEDDING, OUTPUT, Description, Layer
from launcher.families.family import Family
from launcher.families.registry import FAMILIES, choose_family, family_named
from launcher.families.standard import StandardBlocks
from launcher.families.tensors import BY_VOCABULARY, SKIPPED, Normal, Role, TensorSpec
from launcher.options.finetune import LoraOptions
from launcher.options.model import ModelOptions


def _family_of(model: ModelOptions) -> Family:
    return Family() if model.family is None else family_named(model.family)


def describe_layers(blocks: StandardBlocks, lora: LoraOptions | None = None) -> tuple[Layer, ...]:
    """Unlike the whole model, they can be described before the vocabulary is known."""
    family = _family_of(blocks.model)
    distinct: dict[object, Layer] = {}
    layers = (family.layer(blocks, number) for number in range(blocks.model.num_layers))
    parts_of = None
    if lora and lora.separate_parts:
        parts_of = partial(_parts_in, choose_family(blocks.model), lora)
    return tuple(
        distinct.setdefault(tuple(each.items()), Layer(each, lora, parts_of)) for each in layers
    )


def _parts_in(family: Family, lora: LoraOptions, weight: TensorSpec) -> tuple[int, ...]:
    """PEFT gives an A to each module of the family."""
    stored_as, skipped = family.stored_as(weight), lora.skipped_parts or ()
    adapted = [at for at, name in enumerate(stored_as.modules) if name not in skipped]
    return tuple(adapted.index(at) if at in adapted else SKIPPED for at in stored_as.places)


def describe(
    model: ModelOptions, lora: LoraOptions | None = None, megatron: Mapping[str, Any] | None = None
) -> Description:
    """`model` is that of a Config, or of a checkpoint's."""
    return _describe(model, lora, json.dumps(megatron or {}), FAMILIES.get(model.family or ""))


@lru_cache(maxsize=16)
def _describe(
    model: ModelOptions, lora: LoraOptions | None, megatron: str, family: Family | None
) -> Description:
    """`family` is only a key of the cache, since a plugin can replace one."""
    if model.vocab_size is None:
        raise UserError(
            "model.vocab_size: not known, because the model or its tokenizer can't be read here. "
            "Give model.vocab_size=N."
        )
    if model.is_on_transformers:
        from launcher.families.transformers_layers.describing import describe_modules

        return describe_modules(model, lora)
    blocks = StandardBlocks(model, json.loads(megatron))
    table, drawn = (model.vocab_size, model.hidden_size), Normal(blocks.embedding_std)
    is_tied = model.tie_embeddings
    before = [
        TensorSpec(EMBEDDING, table, Role.EMBEDDING, drawn, BY_VOCABULARY, is_tied_output=is_tied)
    ]
    if model.position_embedding == "learned" and model.max_positions is not None:
        name, shape = "embedding.position_embeddings.weight", (model.max_positions, table[1])
        before.append(TensorSpec(name, shape, Role.EMBEDDING, drawn))
    if (after_embedding := _family_of(model).after_embedding(blocks)) is not None:
        before += [tensor.under("after_embedding") for tensor in after_embedding.tensors()]
    after = [tensor.under("decoder.final_layernorm") for tensor in blocks.norm().tensors()]
    if not is_tied:
        after.append(TensorSpec(OUTPUT, table, Role.OUTPUT, Normal(model.init_std), BY_VOCABULARY))
    layers = describe_layers(blocks, lora)
    return Description(
        hidden_size=model.hidden_size,
        vocab_size=model.vocab_size,
        before_layers=tuple(before),
        layers=layers,
        after_layers=tuple(after),
        lora=lora,
        mtp_layers=(replace(layers[-1], blocks=blocks.mtp_layer(layers[-1].blocks)),)
        * model.num_mtp_layers,
        after_embedding=after_embedding,
        width_multiplier=model.width_multiplier,
    )
