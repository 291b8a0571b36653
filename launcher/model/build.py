"""Builds this rank's chunks of the model, and their parameter table."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import nn

from launcher.engine.parameters import Entry, split_spans
from launcher.model.embedding import WordEmbedding
from launcher.model.gpt import Gpt
from launcher.model.lora import add_adapters
from launcher.model.loss import OutputLayer
from launcher.model.spec import chosen_layer_spec
from launcher.model.transformer_config import build_transformer_config
from launcher.schema import Config

EMBEDDING_NAME = "embedding.word_embeddings.weight"


def build_chunks(config: Config, device: torch.device, dtype: torch.dtype) -> list[Gpt]:
    """The weights are not yet filled."""
    transformer_config = build_transformer_config(config, device, dtype)
    spec = chosen_layer_spec(config.model.spec, transformer_config)
    interleaved = config.parallel.interleaved_chunks
    chunks = []
    for index in range(interleaved) if interleaved else [None]:
        chunk = Gpt(transformer_config, spec, config.model, device, index).to(device, dtype)
        if config.finetune.lora is not None:
            add_adapters(chunk, config.finetune.lora)
        chunks.append(chunk)
    return chunks


def parameter_table(chunks: list[Gpt], vocab_size: int) -> list[Entry]:
    return [entry for chunk in chunks for entry in _entries(chunk, vocab_size)]


def _entries(chunk: Gpt, vocab_size: int) -> Iterator[Entry]:
    group = parallel_state.get_tensor_model_parallel_group()
    for local_name, parameter in chunk.named_parameters():
        owner_name, _, attribute = local_name.rpartition(".")
        owner = chunk.get_submodule(owner_name)
        is_tied_copy = isinstance(owner, OutputLayer) and chunk.share_embeddings_and_output_weights
        name = EMBEDDING_NAME if is_tied_copy else _global_name(chunk, local_name)
        shape, dim = list(parameter.shape), _split_dim(owner, attribute, parameter)
        if dim is None:
            yield Entry(name, parameter, owner, tuple(shape), is_replica=group.rank() > 0)
            continue
        is_vocabulary = isinstance(owner, OutputLayer | WordEmbedding)
        is_gated = owner_name.endswith("linear_fc1") and chunk.config.gated_linear_unit
        local_size = shape[dim]
        shape[dim] = vocab_size if is_vocabulary else local_size * group.size()
        stride = 2 if is_gated and group.size() > 1 else 1
        spans = split_spans(local_size, shape[dim], group.rank(), stride)
        yield Entry(name, parameter, owner, tuple(shape), dim, spans, is_replica=is_tied_copy)


def _split_dim(owner: nn.Module, attribute: str, parameter: Any) -> int | None:
    if isinstance(owner, tensor_parallel.ColumnParallelLinear):
        return None if attribute == "lora_a" else 0
    if isinstance(owner, tensor_parallel.RowParallelLinear):
        return 1 if attribute in ("weight", "lora_a") else None
    if isinstance(owner, OutputLayer | WordEmbedding):
        return 0
    # Megatron's convention, for layers of a user's spec.
    return parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None


def _global_name(chunk: Gpt, local_name: str) -> str:
    if (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", local_name)) is None:
        return local_name
    layer, rest = chunk.decoder.layers[int(match[1])], match[2]
    if expert := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(.+)", rest):
        rest = f"mlp.experts.{layer.mlp.local_expert_indices[int(expert[1])]}.{expert[2]}"
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"
