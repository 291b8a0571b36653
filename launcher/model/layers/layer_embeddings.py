"""Gemma 4's embeddings for each layer: making them, and adding one to the residual stream."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn
from torch.nn import functional

from launcher.families.blocks.base import Handover
from launcher.families.blocks.gemma4 import EmbeddingGateBlock, LayerEmbeddingsBlock
from launcher.model.attention import RowLayout
from launcher.model.layers.embedding import WordEmbedding
from launcher.model.layers.norms import Norm
from launcher.model.linear.parallel import ReplicatedLinear


def layer_embeddings_spec(config: Any, block: LayerEmbeddingsBlock) -> Any:
    return ModuleSpec(LayerEmbeddings, {"block": block})


def embedding_gate_spec(config: Any, block: EmbeddingGateBlock) -> Any:
    return ModuleSpec(EmbeddingGate, {"block": block})


class LayerEmbeddings(nn.Module):
    """The first stage makes those of all layers."""

    def __init__(self, config: Any, block: LayerEmbeddingsBlock) -> None:
        super().__init__()
        self.block, width = block, block.norm.width
        shape = next(block.tensors()).local_shape(config.tensor_model_parallel_size)
        weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        tensor_parallel.set_tensor_model_parallel_attributes(weight, True, 0, 1)
        self.table = WordEmbedding(weight, config, width**0.5, config.sequence_parallel)
        self.projection = ReplicatedLinear(config, block.hidden_size, shape[1])
        self.norm = Norm(config, width, block=block.norm)

    def forward(self, ids: Tensor, embedded: Tensor) -> dict[Handover, Tensor]:
        rows = self.table(ids)
        if not self.table.scatters_positions:
            rows = rows.transpose(0, 1)
        projected, _ = self.projection(embedded.to(rows.dtype))
        by_layer = (self.block.num_layers, -1)
        normed = self.norm((projected * self.block.hidden_size**-0.5).unflatten(2, by_layer))
        embeddings = (normed + rows.unflatten(2, by_layer)) * 0.5**0.5
        return dict(zip(self.block.offers(), embeddings.unbind(2), strict=True))


class EmbeddingGate(nn.Module):
    """It follows the MLP."""

    def __init__(self, config: Any, block: EmbeddingGateBlock) -> None:
        super().__init__()
        self.embedding, hidden = block.embedding, block.norm.width
        self.gate = ReplicatedLinear(config, hidden, block.embedding.width)
        self.projection = ReplicatedLinear(config, block.embedding.width, hidden)
        self.norm = Norm(config, hidden, block=block.norm)

    def forward(self, hidden: Tensor, layout: RowLayout) -> Tensor:
        gate, _ = self.gate(hidden.to(self.gate.weight.dtype))
        own = layout.handed[self.embedding].to(gate.dtype)
        added, _ = self.projection(functional.gelu(gate, approximate="tanh") * own)
        return hidden + self.norm(added)
