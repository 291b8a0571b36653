"""A LoRA run as a PEFT adapter."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from launcher.errors import UserError
from launcher.families.config_json import read_config
from launcher.families.describing import describe
from launcher.families.description import OUTPUT
from launcher.families.registry import choose_family
from launcher.families.stored import place_in_stack
from launcher.families.tensors import SKIPPED, TensorSpec, adapters_of, is_adapter
from launcher.families.wrapper import Wrapper
from launcher.files.peft import ADAPTER_CONFIG, ADAPTER_FILE, BASE_PRECISION
from launcher.options.finetune import LoraOptions
from launcher.weights.huggingface.base import wrapper_of
from launcher.weights.huggingface.export import Weights, converted, rounding_to
from launcher.weights.huggingface.naming import PEFT_PREFIX, WRAPPED_PREFIX, Naming, mtp_depth
from launcher.weights.huggingface.writing import write_json, write_tensors
from launcher.weights.origin import Origin

# A module's A and B.
Factors = tuple[Tensor, Tensor]
MLP_TARGETS = {"linear_fc1", "linear_fc2"}

log = logging.getLogger(__name__)


def write_adapter(
    folder: Path,
    origin: Origin,
    lora: LoraOptions,
    trained: Weights,
    dtype: torch.dtype,
    base_name: str | None,
) -> None:
    """`trained` gives the adapters, the tensors of `also_train` and the buffers."""
    model, wrapper = origin.model, _wrapper(origin)
    family = choose_family(model)
    described = [
        each for each in describe(model, lora).base_tensors.values() if mtp_depth(each.name) is None
    ]
    everything = described
    if model.num_mtp_layers:
        log.warning("PEFT has no place for the adapters of model.mtp, which are left out.")

    has_adapted_experts = model.moe is not None and bool(MLP_TARGETS & set(lora.targets))
    # What `finetune.lora.adapter` did not adapt has stayed zero, and is left out again.
    if lora.adapter and has_adapted_experts:
        downs = (
            down for each in described if _is_routed(each) for down in adapters_of(each, lora)[:1]
        )
        has_adapted_experts = any(trained(down).any() for down in downs)
        described = [each for each in described if has_adapted_experts or not _is_routed(each)]
    if has_adapted_experts and "linear_fc2" not in lora.targets:
        lora, trained = _with_idle_down_adapters(lora, trained)

    # PEFT only warns of names that it misses, so each class that may be the base gets its own.
    prefixes: list[str | None] = [WRAPPED_PREFIX] if wrapper else []
    if wrapper is None or wrapper.also_loads_as_text:
        prefixes.append(None)
    factors: dict[str, Factors] = {}
    whole: dict[str, Tensor] = {}
    known: set[str] = set()
    for naming in (Naming(family, model, prefix) for prefix in prefixes):
        if family.peft_needs_stacks:
            naming = naming.with_all_experts_stacked(described)
        factors |= _factors(described, naming, lora, trained)
        whole |= _whole_tensors(described, naming, lora, rounding_to(dtype, trained), dtype)
        known |= {n.removesuffix(".weight") for t in everything for n in naming.stored_as(t).names}
    whole |= {family.renamed(name): values.clone() for name, values in whole.items()}
    modules, stacks = _split_off_stacks(factors)
    tensors = dict(whole)
    for module, (down, up) in (modules | _nested(stacks)).items():
        pair = (f"{module}.lora_A.weight", down), (f"{module}.lora_B.weight", up)
        tensors.update(converted(pair, dtype))
    named = {PEFT_PREFIX + name: values for name, values in tensors.items()}
    metadata = {BASE_PRECISION: lora.base_precision} if lora.base_precision else {}
    write_tensors(folder / ADAPTER_FILE, named, **metadata)

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        # PEFT refuses dropout for experts. It would act in further training only.
        "lora_dropout": 0.0 if has_adapted_experts else lora.dropout,
        "target_modules": sorted(_shortest_endings(modules, known - set(modules))),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "fan_in_fan_out": family.is_transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if stacks:
        endings = {".".join(name.split(".")[-3:]) for name in stacks}
        config["target_parameters"] = sorted(endings)
    if wrapper:
        # A vision tower has modules with the same endings.
        config["exclude_modules"] = f"({'|'.join(map(re.escape, wrapper.untrained))}).*"
    write_json(folder / ADAPTER_CONFIG, config)


def _is_routed(tensor: TensorSpec) -> bool:
    return ".experts." in tensor.name


def _with_idle_down_adapters(lora: LoraOptions, trained: Weights) -> tuple[LoraOptions, Weights]:
    """PEFT finds the experts' adapters of gate and up only beneath those of down.

    With both factors at zero, these add nothing, and get no gradient in further training.
    """

    def read(tensor: TensorSpec) -> Tensor:
        is_idle = is_adapter(tensor.name) and ".linear_fc2." in tensor.name
        return torch.zeros(tensor.shape) if is_idle else trained(tensor)

    return lora.model_copy(update={"targets": (*lora.targets, "linear_fc2")}), read


def _wrapper(origin: Origin) -> Wrapper | None:
    """That of the model that PEFT will put the adapter on. Its modules have other names."""
    if choose_family(origin.model).wrapper is None:
        return None
    try:
        path = origin.first_model_path()
        return None if path is None else wrapper_of(read_config(path), origin.model)
    except UserError as error:
        raise UserError(
            f"{error}\nThe adapter's names depend on whether its base model is multimodal. "
            "If that has moved, give --base."
        ) from None


def _factors(
    described: Iterable[TensorSpec], naming: Naming, lora: LoraOptions, trained: Weights
) -> dict[str, Factors]:
    """Each of their layers that we fuse gets its own rows of B, and its own A or the shared one."""
    factors = {}
    for weight in (tensor for tensor in described if adapters_of(tensor, lora)):
        (down, up), stored_as = adapters_of(weight, lora), naming.stored_as(weight)
        pieces = replace(stored_as, tensor=up, is_transposed=False).split(trained(up))
        downs = trained(down).split(lora.rank)
        numbers = dict(zip(stored_as.places, weight.lora_parts, strict=False))
        for at, (name, piece) in enumerate(zip(stored_as.names, pieces, strict=True)):
            number = numbers.get(at, 0)
            is_idle = lora.adapter and not (
                _is_routed(weight) or downs[number].any() or piece.any()
            )
            if number != SKIPPED and not is_idle:
                factors[name.removesuffix(".weight")] = downs[number].clone(), piece
    return factors


def _split_off_stacks(factors: dict[str, Factors]) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """Those of modules, and those of tensors that stack experts, joined as PEFT joins them."""
    modules, experts = {}, defaultdict(list)
    for name, pair in factors.items():
        if place := place_in_stack(name):
            experts[place[0]].append(pair)
        else:
            modules[name] = pair
    return modules, {
        name: (torch.cat([a for a, _ in pairs]), torch.stack([b for _, b in pairs], 2).flatten(1))
        for name, pairs in experts.items()
    }


def _nested(stacks: dict[str, Factors]) -> dict[str, Factors]:
    """PEFT wraps a module once for each of its adapted tensors, so the first lies innermost."""
    nested: dict[str, Factors] = {}
    for name, pair in reversed(stacks.items()):
        module = name.rpartition(".")[0]
        while module in nested:
            module += ".base_layer"
        nested[module] = pair
    return nested


def _whole_tensors(
    described: list[TensorSpec],
    naming: Naming,
    lora: LoraOptions,
    trained: Weights,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """PEFT saves a module whole, so a trained router brings its balancing bias, in fp32."""

    def module_of(tensor: TensorSpec) -> str:
        return naming.stored_as(tensor).names[0].rpartition(".")[0]

    modules = {module_of(each) for each in described if each.is_trained(lora)}
    whole: dict[str, Tensor] = {}
    for tensor in (each for each in described if module_of(each) in modules):
        # PEFT saves a tied embedding and the output layer as two modules.
        for name in (tensor.name, OUTPUT) if tensor.is_tied_output else (tensor.name,):
            (theirs,) = naming.stored_as(replace(tensor, name=name)).names
            stored_type = torch.float32 if tensor.is_buffer else dtype
            whole.update(converted([(theirs, trained(tensor))], stored_type))
    return whole


def _shortest_endings(modules: Iterable[str], others: Iterable[str]) -> set[str]:
    """PEFT picks modules by the end of their name. GPT-2 has two that end in c_proj."""

    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    taken = {ending for module in others for ending in endings(module)}
    return {next(ending for ending in endings(module) if ending not in taken) for module in modules}
