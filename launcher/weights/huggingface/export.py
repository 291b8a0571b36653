"""A run's weights as a Hugging Face model, or as a PEFT adapter."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.errors import UserError, first_few
from launcher.families import Description, Family, choose_family, describe
from launcher.families.description import OUTPUT
from launcher.families.stored import place_in_stack
from launcher.families.tensors import TensorSpec, adapters_of
from launcher.files.manifest import Manifest
from launcher.options.finetune import LoraOptions
from launcher.options.model import ModelOptions
from launcher.rules.megatron import unexportable_fields
from launcher.weights.huggingface.writing import write_json, write_shards, write_tensors

Weights = Callable[[TensorSpec], Tensor]

log = logging.getLogger(__name__)


def check_exportable(model: ModelOptions, megatron: dict[str, Any]) -> None:
    """Refuse a run whose logits transformers would not reproduce."""
    choose_family(model)
    if changed := unexportable_fields(model, megatron):
        settings = ", ".join(f"megatron.{name}={value}" for name, value in changed.items())
        raise UserError(f"{settings}: no Hugging Face family computes this")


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
    tensors = map(weights, description.base_tensors.values())
    if all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in tensors):
        return dtype
    log.info("Writing fp32, as %s would round the trained weights. --dtype chooses.", name)
    return torch.float32


def _converted(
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
    family: Family,
    description: Description,
    weights: Weights,
    dtype: torch.dtype,
    shard_bytes: int,
) -> None:
    """Writes the model's safetensors under the family's names. Buffers stay in fp32."""

    def stored(tensor: TensorSpec) -> Iterator[tuple[str, Tensor]]:
        stored_as = family.stored_as(tensor)
        pieces = zip(stored_as.names, stored_as.split(weights(tensor)), strict=True)
        return _converted(pieces, torch.float32 if tensor.is_buffer else dtype)

    tensors = (pair for tensor in description.base_tensors.values() for pair in stored(tensor))
    names = (
        name for each in description.base_tensors.values() for name in family.stored_as(each).names
    )
    write_shards(folder, _stacked(tensors, names), shard_bytes)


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


def write_adapter(
    folder: Path, model: ModelOptions, lora: LoraOptions, adapters: Weights, dtype: torch.dtype
) -> None:
    """Each of their layers that we fuse gets the same A, and its own rows of B."""
    family, tensors, modules = choose_family(model), {}, []
    described = describe(model).tensors.values()
    for weight in (tensor for tensor in described if adapters_of(tensor, lora)):
        (down, up), stored_as = adapters_of(weight, lora), family.stored_as(weight)
        pieces = replace(stored_as, tensor=up, is_transposed=False).split(adapters(up))
        for name, piece in zip(stored_as.names, pieces, strict=True):
            modules.append(name.removesuffix(".weight"))
            tensors[f"base_model.model.{modules[-1]}.lora_A.weight"] = adapters(down)
            tensors[f"base_model.model.{modules[-1]}.lora_B.weight"] = piece
    whole_modules = set()
    for tensor in (tensor for tensor in described if tensor.is_trained(lora)):
        # PEFT saves a tied embedding and the output layer as two modules.
        for name in (tensor.name, OUTPUT) if tensor.is_tied_output else (tensor.name,):
            (theirs,) = family.stored_as(replace(tensor, name=name)).names
            tensors[f"base_model.model.{theirs}"] = adapters(tensor)
            whole_modules.add(theirs.rpartition(".")[0])
    others = {
        name.removesuffix(".weight") for each in described for name in family.stored_as(each).names
    }
    targets = _shortest_endings(modules, others - set(modules))
    write_tensors(folder / "adapter_model.safetensors", dict(_converted(tensors.items(), dtype)))
    write_json(
        folder / "adapter_config.json",
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.path,
            "r": lora.rank,
            "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": sorted(targets),
            "modules_to_save": sorted(whole_modules) or None,
            "fan_in_fan_out": family.is_transposed,
            "bias": "none",
            "inference_mode": True,
        },
    )


def _shortest_endings(modules: Iterable[str], others: Iterable[str]) -> set[str]:
    """PEFT picks modules by the end of their name. GPT-2 has two that end in c_proj."""

    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    taken = {ending for module in others for ending in endings(module)}
    return {next(ending for ending in endings(module) if ending not in taken) for module in modules}
