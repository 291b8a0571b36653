"""A run's weights as a Hugging Face model, or as a PEFT adapter."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.errors import UserError
from launcher.options.finetune import LoraOptions
from launcher.options.huggingface import choose_family
from launcher.options.model import ModelOptions
from launcher.shapes import Shapes, is_adapter, parameter_shapes
from launcher.weights.huggingface.mapping import Mapping
from launcher.weights.huggingface.reading import first_few
from launcher.weights.huggingface.writing import write_json, write_shards, write_tensors

Weights = Callable[[str], Tensor]

# Fields of TransformerConfig that change what the weights compute, and their neutral values.
NEUTRAL_MEGATRON_FIELDS: dict[str, Any] = {
    "softmax_scale": None,
    "rotary_interleaved": False,
    "no_rope_freq": None,
    "layernorm_zero_centered_gamma": False,
    "apply_residual_connection_post_layernorm": False,
    "glu_linear_offset": 0.0,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_topk_limited_devices": None,
    "moe_router_num_groups": None,
    "moe_router_group_topk": None,
    "moe_router_force_load_balancing": False,
    "moe_router_force_biased": None,
    "moe_apply_probs_on_input": False,
    "moe_mlp_glu_interleave_size": None,
    "moe_num_hash_layers": 0,
    "moe_use_norm_before_up_proj": False,
}

log = logging.getLogger(__name__)


def check_exportable(
    model: ModelOptions, lora: LoraOptions | None, megatron: dict[str, Any], stored: Shapes
) -> None:
    """Refuse a run whose logits transformers would not reproduce from `stored` tensors."""
    choose_family(model)
    changed = [
        f"megatron.{name}={value}"
        for name, value in megatron.items()
        if value != NEUTRAL_MEGATRON_FIELDS.get(name, value)
    ]
    if megatron.get("moe_router_load_balancing_type") == "sinkhorn":
        changed.append("megatron.moe_router_load_balancing_type=sinkhorn")
    if changed:
        raise UserError(f"{', '.join(changed)}: no Hugging Face family computes this")
    shapes = parameter_shapes(model, lora)
    trained = {name: shape for name, shape in shapes.items() if not lora or is_adapter(name)}
    if odd := [name for name in trained | stored if trained.get(name) != stored.get(name)]:
        raise UserError(f"the checkpoint differs from the standard layers in {first_few(odd)}")


def merge_adapters(
    model: ModelOptions,
    lora: LoraOptions,
    adapters: Weights,
    base: Callable[[str, tuple[int, ...]], Tensor],
) -> Weights:
    shapes = parameter_shapes(model, lora)

    def read(name: str) -> Tensor:
        weight = base(name, shapes[name]).float()
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or f"{layer}.lora_a" not in shapes:
            return weight
        down, up = adapters(f"{layer}.lora_a"), adapters(f"{layer}.lora_b")
        return torch.addmm(weight, up, down, alpha=lora.alpha / lora.rank)

    return read


def lossless_dtype(
    model: ModelOptions, weights: Weights, base_config: dict[str, Any]
) -> torch.dtype:
    """The base model's type if it holds every weight exactly, else fp32.

    A fine-tune moves most weights by less than bf16 can show, so rounding is the user's choice.
    """
    name = base_config.get("dtype") or base_config.get("torch_dtype")
    if name not in ("bfloat16", "float16"):
        return torch.float32
    dtype: torch.dtype = getattr(torch, name)
    tensors = map(weights, parameter_shapes(model))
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
    folder: Path, model: ModelOptions, weights: Weights, dtype: torch.dtype, shard_bytes: int
) -> None:
    mapping = Mapping(model)
    tensors = (
        pair
        for name in parameter_shapes(model)
        for pair in zip(mapping.their_names(name), mapping.split(name, weights(name)), strict=True)
    )
    write_shards(folder, _converted(tensors, dtype), shard_bytes)


def write_adapter(
    folder: Path, model: ModelOptions, lora: LoraOptions, adapters: Weights, dtype: torch.dtype
) -> None:
    """Each of their layers that we fuse gets the same A, and its own rows of B."""
    mapping = Mapping(model)
    tensors, targets = {}, set()
    for name in parameter_shapes(model, lora):
        if not name.endswith(".lora_b"):
            continue
        down = adapters(name.removesuffix("b") + "a")
        pieces = mapping.split(name, adapters(name))
        for module, up in zip(mapping.modules(name), pieces, strict=True):
            tensors[f"base_model.model.{module}.lora_A.weight"] = down
            tensors[f"base_model.model.{module}.lora_B.weight"] = up
            # GPT-2 has a c_proj in both attention and MLP, so there the parent is named too.
            targets.add(".".join(module.split(".")[-2 if module.endswith(".c_proj") else -1 :]))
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
            "fan_in_fan_out": mapping.table.transposed,
            "bias": "none",
            "inference_mode": True,
        },
    )
