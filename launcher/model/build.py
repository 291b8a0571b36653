"""Builds this rank's chunks of the model."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from launcher.families.nf4 import has_nf4_base, is_quantisable
from launcher.families.tensors import TensorSpec, adapter_names
from launcher.model.experts.mixture import group_experts
from launcher.model.gpt import Gpt
from launcher.model.linear import nf4
from launcher.model.linear.lora import add_adapters, prepare_for_recomputation
from launcher.model.linear.parallel import ColumnLinear, ReplicatedLinear, RowLinear, use_fp8
from launcher.model.spec import chosen_layer_spec
from launcher.model.table import global_name
from launcher.model.transformer_config import build_transformer_config
from launcher.schema import Config

LINEAR_LAYERS = (ColumnLinear, RowLinear, ReplicatedLinear)


def build_chunks(config: Config, device: torch.device, dtype: torch.dtype) -> list[Any]:
    """The weights are not yet filled."""
    if config.model.is_on_transformers:
        # Not at the top, because transformers takes seconds to import.
        from launcher.model.transformers_layers.chunk import TransformersChunk

        return [TransformersChunk(config, device, dtype)]
    transformer_config = build_transformer_config(config, device, dtype)
    layers, interleaved = config.description.all_layers, config.parallel.interleaved_chunks
    spec_of = {
        layer: chosen_layer_spec(config.model.spec, transformer_config, layer)
        for layer in dict.fromkeys(layers)
    }
    specs, chunks = [spec_of[layer] for layer in layers], []
    dithers = dtype != torch.float32 and config.model.rounding == "unbiased"
    is_in_nf4 = has_nf4_base(config.finetune.lora)
    for index in range(interleaved) if interleaved else [None]:
        with nf4.placeholders_in(LINEAR_LAYERS, device) if is_in_nf4 else nullcontext():
            chunk = Gpt(transformer_config, specs, config, device, index).to(device, dtype)
        if config.train.precision == "fp8":
            use_fp8(chunk, device)
        if (lora := config.finetune.lora) is not None:
            is_target = partial(_is_adapted, chunk, config, lora.targets)
            add_adapters(chunk, lora, is_target, dithers, partial(_weight_of, chunk, config))
            if transformer_config.recompute_granularity or config.may_have_users_layers:
                prepare_for_recomputation(chunk)
            for name, parameter in chunk.named_parameters():
                tensor = config.description.tensors.get(global_name(chunk, name))
                if tensor is not None and tensor.is_trained(lora):
                    parameter.requires_grad_()
        group_experts(chunk, lora, dithers)
        if is_in_nf4:
            nf4.allocate(chunk, partial(_is_quantisable, chunk, config))
        chunks.append(chunk)
    return chunks


def _weight_of(chunk: Gpt, config: Config, module_name: str) -> TensorSpec | None:
    return config.description.tensors.get(global_name(chunk, f"{module_name}.weight"))


def _is_quantisable(chunk: Gpt, config: Config, weight_name: str) -> bool:
    return is_quantisable(config.description.tensors[global_name(chunk, weight_name)])


def _is_adapted(chunk: Gpt, config: Config, targets: Sequence[str], module_name: str) -> bool:
    """The description decides. A layer that a user's spec adds is a target by its name."""
    if (weight := _weight_of(chunk, config, module_name)) is not None:
        return adapter_names(weight.name)[0] in config.description.tensors
    return module_name.rpartition(".")[2] in targets
