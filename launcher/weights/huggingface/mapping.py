"""Our tensors to a family's and back, from one table. Names and shapes need no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.options.huggingface import choose_family
from launcher.options.model import ModelOptions
from launcher.shapes import known_size

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


@dataclass(frozen=True)
class Table:
    # What the names of the model without its head start with. Older files leave it out.
    prefix: str
    layers: str
    # Our module to theirs. Several of theirs are stacked by rows; {} is an expert's number.
    outside_layers: dict[str, str]
    in_layer: dict[str, tuple[str, ...]]
    # Constants that older releases of transformers saved beside the weights.
    buffers: tuple[str, ...]
    # Linear weights are stored as [in, out].
    transposed: bool = False


LLAMA = Table(
    prefix="model.",
    layers="model.layers",
    outside_layers={
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    },
    in_layer={
        "input_layernorm": ("input_layernorm",),
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.q_layernorm": ("self_attn.q_norm",),
        "self_attention.k_layernorm": ("self_attn.k_norm",),
        "self_attention.linear_proj": ("self_attn.o_proj",),
        "pre_mlp_layernorm": ("post_attention_layernorm",),
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": ("mlp.down_proj",),
        "mlp.router": ("mlp.gate",),
        "mlp.experts.{}.linear_fc1": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        "mlp.experts.{}.linear_fc2": ("mlp.experts.{}.down_proj",),
    },
    buffers=(".rotary_emb.inv_freq",),
)
GPT2 = Table(
    prefix="transformer.",
    layers="transformer.h",
    outside_layers={
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
    },
    in_layer={
        "input_layernorm": ("ln_1",),
        "self_attention.linear_qkv": ("attn.c_attn",),
        "self_attention.linear_proj": ("attn.c_proj",),
        "pre_mlp_layernorm": ("ln_2",),
        "mlp.linear_fc1": ("mlp.c_fc",),
        "mlp.linear_fc2": ("mlp.c_proj",),
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
    transposed=True,
)
TABLES = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"), LLAMA) | {"gpt2": GPT2}


class Mapping:
    """Converts the tensors of one model, by our global names."""

    def __init__(self, model: ModelOptions) -> None:
        self.table = TABLES[model.family if model.family in TABLES else choose_family(model)]
        self._groups = known_size(model, "num_query_groups")
        head = known_size(model, "head_size")
        # Rows of queries, keys and values in one query group.
        self._group_rows = [known_size(model, "num_heads") // self._groups * head, head, head]

    def modules(self, name: str) -> list[str]:
        """Their modules that hold our parameter."""
        module = name.rpartition(".")[0]
        if module in self.table.outside_layers:
            return [self.table.outside_layers[module]]
        _, _, layer, inner = module.split(".", 3)
        expert = re.findall(r"\.(\d+)\.", inner)
        theirs = self.table.in_layer[re.sub(r"\.\d+\.", ".{}.", inner)]
        return [f"{self.table.layers}.{layer}.{part.format(*expert)}" for part in theirs]

    def their_names(self, name: str) -> list[str]:
        return [f"{module}.{name.rpartition('.')[2]}" for module in self.modules(name)]

    def their_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = [(rows, *shape[1:]) for rows in self._rows(name, shape[0])]
        if self._is_transposed(name):
            shapes = [shape[::-1] for shape in shapes]
        return dict(zip(self.their_names(name), shapes, strict=True))

    def split(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Our tensor as one tensor for each of their modules."""
        import torch

        if _is_qkv(name):
            parts = tensor.unflatten(0, (self._groups, -1)).split(self._group_rows, dim=1)
            tensor = torch.cat([part.flatten(0, 1) for part in parts])
        pieces = tensor.split(self._rows(name, len(tensor)))
        return [piece.t() if self._is_transposed(name) else piece for piece in pieces]

    def join(self, name: str, pieces: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        import torch

        pieces = [piece.t() if self._is_transposed(name) else piece for piece in pieces]
        tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if _is_qkv(name):
            parts = tensor.split([self._groups * rows for rows in self._group_rows])
            grouped = [part.unflatten(0, (self._groups, -1)) for part in parts]
            tensor = torch.cat(grouped, dim=1).flatten(0, 1)
        return tensor.contiguous()

    def _rows(self, name: str, total: int) -> list[int]:
        count = len(self.modules(name))
        if _is_qkv(name) and count > 1:
            return [self._groups * rows for rows in self._group_rows]
        return [total // count] * count

    def _is_transposed(self, name: str) -> bool:
        return self.table.transposed and ".linear_" in name and name.endswith(".weight")


def _is_qkv(name: str) -> bool:
    return ".linear_qkv." in name
