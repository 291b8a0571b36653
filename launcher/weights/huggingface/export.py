"""A run's weights as a Hugging Face model."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.errors import UserError, first_few
from launcher.families.description import EMBEDDING, OUTPUT, Description
from launcher.families.registry import choose_family
from launcher.families.stored import place_in_stack
from launcher.families.tensors import TensorSpec
from launcher.options.model import ModelOptions
from launcher.rules.megatron.consequences import unexportable_fields
from launcher.store.manifest import Manifest
from launcher.weights.huggingface.base import Base
from launcher.weights.huggingface.entries import SafetensorsEntry, StoredTensor
from launcher.weights.huggingface.folding import without_multipliers
from launcher.weights.huggingface.naming import Naming
from launcher.weights.huggingface.reading import HuggingFaceWeights
from launcher.weights.huggingface.writing import write_shards
from launcher.weights.rounding import rounded_without_bias

Weights = Callable[[TensorSpec], Tensor]

log = logging.getLogger(__name__)


def check_exportable(model: ModelOptions, megatron: dict[str, Any]) -> None:
    """Refuse a run whose logits transformers would not reproduce."""
    choose_family(model)
    if changed := unexportable_fields(model, megatron):
        settings = ", ".join(f"megatron.{name}={value}" for name, value in changed.items())
        raise UserError(
            f"{settings}: no Hugging Face family computes this, so the run cannot be exported"
        )


def check_standard_layers(description: Description, manifest: Manifest) -> None:
    """Refuse a checkpoint that holds other tensors than the family has names for."""
    tensors = description.tensors
    saved = {
        name: each
        for name, each in tensors.items()
        if each.is_buffer or each.is_trained(description.lora)
    }
    expected = {name: list(each.shape) for name, each in saved.items()}
    stored = {name: manifest.shapes[f"model/{name}"] for name in manifest.names("model")}
    odd = [name for name in expected | stored if expected.get(name) != stored.get(name)]
    # Under LoRA, the checksums show which frozen tensors the layers had.
    odd += [
        name
        for name in tensors
        if name not in saved and name not in manifest.progress["frozen_digests"]
    ]
    if odd:
        raise UserError(f"the checkpoint differs from the standard layers in {first_few(odd)}")


def lossless_dtype(
    description: Description, weights: Weights, base_config: dict[str, Any]
) -> torch.dtype:
    """The base model's type if it holds every weight exactly, else fp32.

    A fine-tune moves most weights by less than bf16 can show, so rounding is the user's choice.
    """
    name = base_config.get("dtype") or base_config.get("torch_dtype")
    if name not in ("bfloat16", "float16"):
        return torch.float32
    dtype: torch.dtype = getattr(torch, name)
    tensors = (weights(each) for each in description.base_tensors.values() if not each.is_buffer)
    if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in tensors):
        return dtype
    log.info(
        "Writing fp32, as %s would round the trained weights. Give --dtype for another type.", name
    )
    return torch.float32


def rounding_to(dtype: torch.dtype, weights: Weights) -> Weights:
    """The same weights, which a cast to `dtype` then leaves the same model."""

    def read(tensor: TensorSpec) -> Tensor:
        own_type = torch.float32 if tensor.is_buffer else dtype
        return rounded_without_bias(weights(tensor), own_type)

    return read


def converted(
    tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        # A copy, because safetensors refuses tensors that share memory.
        result = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
        if dtype == torch.float16 and not result.isfinite().all():
            raise UserError(f"--dtype: {name} does not fit in fp16. Use bf16 or fp32")
        yield name, result


def write_weights(
    folder: Path,
    model: ModelOptions,
    description: Description,
    weights: Weights,
    base: Base,
    dtype: torch.dtype,
    shard_bytes: int,
) -> int:
    """Writes the run's tensors under its base's names, and those of the base that it does not use.

    Buffers stay in fp32. Returns how many layers of multi-token prediction the files hold.
    """
    if model.is_on_transformers:
        from launcher.weights.huggingface.transformers_layers import filled_model, write_model

        built = filled_model(model, rounding_to(dtype, weights), dtype)
        write_model(folder, model, built, shard_bytes)
        return 0
    naming = _naming(model, base)
    if naming.held_mtp_layers < model.num_mtp_layers:
        log.warning(
            "model.mtp: %s has no place for %d of the run's %d layer(s), which are left out. "
            "They do not change the logits.",
            naming.family.model_type,
            model.num_mtp_layers - naming.held_mtp_layers,
            model.num_mtp_layers,
        )
    write_shards(folder, stored_tensors(model, description, weights, base, dtype), shard_bytes)
    return max(naming.held_mtp_layers, len(base.weights.mtp_layers) if base.weights else 0)


def stored_tensors(
    model: ModelOptions, description: Description, weights: Weights, base: Base, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """What the files hold, one tensor at a time."""
    naming = _naming(model, base)
    held = [each for each in description.base_tensors.values() if naming.holds(each)]
    copies = _copies(naming, description, base.weights)
    carried = _carried(base)

    weights = rounding_to(dtype, without_multipliers(model, description, weights))

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for tensor in held:
            stored_as = naming.stored_as(tensor)
            pieces = zip(stored_as.names, stored_as.split(weights(tensor)), strict=True)
            yield from converted(pieces, torch.float32 if tensor.is_buffer else dtype)
        yield from converted(((name, weights(each)) for name, each in copies.items()), dtype)
        for name, entry in carried.items():
            if name not in copies:
                values = entry.read()
                is_as_stored = isinstance(entry, SafetensorsEntry)
                yield from converted([(name, values)], values.dtype if is_as_stored else dtype)

    names = (name for each in held for name in naming.stored_as(each).names)
    return _stacked(tensors(), names)


def _naming(model: ModelOptions, base: Base) -> Naming:
    if base.weights is None:
        return Naming(choose_family(model), model)
    if base.wrapper_config is None:
        return replace(base.weights.naming, body_prefix=None, head_prefix="")
    return base.weights.naming


def _copies(
    naming: Naming, description: Description, base: HuggingFaceWeights | None
) -> dict[str, TensorSpec]:
    """The embedding and the head as layers of multi-token prediction repeat them, by their names.

    A layer that is carried keeps its own, unless they are too short for the run's vocabulary.
    """
    ours = {EMBEDDING: description.embedding, OUTPUT: description.output}
    in_base = base.mtp_layers if base else []
    has_grown = base is not None and base.vocab_size < description.vocab_size
    return {
        theirs: ours[name]
        for depth in range(max(naming.held_mtp_layers, len(in_base) if has_grown else 0))
        for theirs, name in naming.mtp_copies(depth).items()
        if depth >= len(in_base) or theirs in in_base[depth]
    }


def _carried(base: Base) -> dict[str, StoredTensor]:
    if base.weights is None:
        return {}
    parts = {
        "the vision tower": base.weights.vision if base.wrapper_config else {},
        "multi-token prediction": base.weights.unused_mtp,
    }
    if listed := [f"{what} ({len(part)} tensors)" for what, part in parts.items() if part]:
        log.info("Carried over from %s, untrained: %s.", base.weights.path, ", ".join(listed))
    return {name: entry for part in parts.values() for name, entry in part.items()}


def _stacked(
    tensors: Iterable[tuple[str, Tensor]], names: Iterable[str]
) -> Iterator[tuple[str, Tensor]]:
    """Joins the experts that a family stores in one tensor. They come in their order."""
    sizes = Counter(place[0] for place in map(place_in_stack, names) if place)
    waiting: dict[str, list[Tensor]] = defaultdict(list)
    for name, tensor in tensors:
        if (place := place_in_stack(name)) is None:
            yield name, tensor
            continue
        waiting[stack := place[0]].append(tensor)
        if len(waiting[stack]) == sizes[stack]:
            yield stack, torch.stack(waiting.pop(stack))
