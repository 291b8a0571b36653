"""Gemma 4: heads by type of layer, shared keys, embeddings for each layer, and perhaps experts."""

import re
from dataclasses import fields, replace
from typing import Any

from launcher.families.blocks import AttentionBlock, Block, ExpertsBlock, MlpBlock
from launcher.families.blocks.gemma4 import (
    EmbeddingGateBlock,
    LayerEmbeddingsBlock,
    NormedExpertsBlock,
    OutputScaleBlock,
    SharingAttentionBlock,
    layer_embedding,
)
from launcher.families.blocks.rope import Rope
from launcher.families.description import Blocks
from launcher.families.family import Json
from launcher.families.gemma import Gemma2
from launcher.families.gemma4_json import read_gemma4, with_one_rope, write_gemma4
from launcher.families.llama import LlamaLike
from launcher.families.registry import register_family
from launcher.families.standard import StandardBlocks
from launcher.families.stored import StoredAs
from launcher.families.tensors import TensorSpec
from launcher.families.wrapper import Wrapper, in_either_place
from launcher.options.blocks import Gemma4Options
from launcher.options.model import ModelOptions


@register_family
class Gemma4Text(LlamaLike):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    wrapper = Wrapper(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        in_either_place("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."),
    )
    keys = {
        **{ours: theirs for ours, theirs in Gemma2.keys.items() if ours != "attention_soft_cap"},
        "num_layers": ("num_hidden_layers", 30),
        "vocab_size": ("vocab_size", 262144),
        "max_positions": ("max_position_embeddings", 131072),
        "sliding_window": ("sliding_window", 512),
        "logit_soft_cap": ("final_logit_softcapping", None),
        "gemma4.keys_are_values": ("attention_k_eq_v", False),
        "gemma4.shared_layers": ("num_kv_shared_layers", 0),
        "gemma4.double_wide_mlp": ("use_double_wide_mlp", False),
        "gemma4.layer_embedding_size": ("hidden_size_per_layer_input", 256),
    }
    fixed = {**Gemma2.fixed, "norm_zero_centered": False, "qk_norm": True, "attention_scale": 1.0}
    translated = {
        *("layer_types", "sliding_rope_theta"),
        *("gemma4.full_head_size", "gemma4.full_num_query_groups", "gemma4.full_rope_share"),
        *("moe.num_experts", "moe.top_k", "moe.ffn_hidden_size"),
    }
    required = {"attention_bias": False}
    activations = Gemma2.activations
    rope_methods = ()
    names_outside_layers = {
        **LlamaLike.names_outside_layers,
        "after_embedding.table": "model.embed_tokens_per_layer",
        "after_embedding.projection": "model.per_layer_model_projection",
        "after_embedding.norm": "model.per_layer_projection_norm",
    }
    names_in_layer = {
        **Gemma2.names_in_layer,
        "mlp.shared_input_norm": "pre_feedforward_layernorm",
        "mlp.shared_experts.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.shared_experts.linear_fc2": "mlp.down_proj",
        "mlp.shared_output_norm": "post_feedforward_layernorm_1",
        "mlp.router": "router.proj",
        "mlp.router.input_gain": "router.scale",
        "mlp.router.expert_gains": "router.per_expert_scale",
        "mlp.input_norm": "pre_feedforward_layernorm_2",
        "mlp.experts.{}.linear_fc1.weight": "experts.gate_up_proj[{}]",
        "mlp.experts.{}.linear_fc2.weight": "experts.down_proj[{}]",
        "mlp.output_norm": "post_feedforward_layernorm_2",
        "embedding_gate.gate": "per_layer_input_gate",
        "embedding_gate.projection": "per_layer_projection",
        "embedding_gate.norm": "post_per_layer_input_norm",
        "output_scale.factor": "layer_scalar",
    }

    def after_embedding(self, blocks: StandardBlocks) -> Block | None:
        model, width = blocks.model, _options(blocks.model).layer_embedding_size
        if not width or model.vocab_size is None:
            return None
        sizes = model.vocab_size, model.hidden_size, model.num_layers
        return LayerEmbeddingsBlock(*sizes, blocks.norm(width), model.init_std)

    def layer(self, blocks: StandardBlocks, number: int) -> Blocks:
        model, options, layer = blocks.model, _options(blocks.model), blocks.layer(number)
        shares_keys = _shares_keys(model, number)
        if isinstance(attention := layer["self_attention"], AttentionBlock):
            attention = SharingAttentionBlock(**_fields_of(attention), shares_keys=shares_keys)
            is_full = model.layer_type(number) == "full"
            layer["self_attention"] = _as_full(attention, options) if is_full else attention
        width = model.ffn_hidden_size * (2 if shares_keys and options.double_wide_mlp else 1)
        if isinstance(mlp := layer["mlp"], MlpBlock):
            layer["mlp"] = replace(mlp, inner_size=width)
        elif isinstance(mlp, ExpertsBlock):
            own = _fields_of(replace(mlp, shared_inner_size=width))
            layer["mlp"] = NormedExpertsBlock(**own, norm=blocks.norm())
            del layer["pre_mlp_layernorm"]
        if options.layer_embedding_size:
            embedding = layer_embedding(number, options.layer_embedding_size)
            layer["embedding_gate"] = EmbeddingGateBlock(embedding, blocks.norm(), model.init_std)
        return layer | {"output_scale": OutputScaleBlock()}

    def respelled(self, config: Json) -> Json:
        return with_one_rope(config)

    def read_config(self, config: Json, shape: Json) -> Json:
        return read_gemma4(config, shape)

    def write_config(self, model: ModelOptions) -> Json:
        return write_gemma4(model, _options(model))

    def other_misfits(self, model: ModelOptions) -> list[str]:
        is_last_full = model.layer_type(model.num_layers - 1) == "full"
        return [] if is_last_full else ["model.layer_types (needs a full layer last)"]

    def stored_as(self, tensor: TensorSpec) -> StoredAs:
        stored = super().stored_as(tensor)
        if ".linear_qkv." in tensor.name and tensor.fusion is not None:
            return replace(stored, names=stored.names[: len(tensor.fusion.rows)])
        return stored

    def ignores(self, name: str, model: ModelOptions) -> bool:
        """The published files have keys and values for the layers that share another's too."""
        unused = re.search(r"(?:^|model\.)layers\.(\d+)\.self_attn\.[kv]_(?:proj|norm)\.", name)
        is_unused = unused is not None and _shares_keys(model, int(unused[1]))
        return is_unused or super().ignores(name, model)


def _options(model: ModelOptions) -> Gemma4Options:
    return model.gemma4 or Gemma4Options()


def _shares_keys(model: ModelOptions, number: int) -> bool:
    return 0 < model.num_layers - number <= _options(model).shared_layers


def _fields_of(block: Block) -> dict[str, Any]:
    return {field.name: getattr(block, field.name) for field in fields(block)}


def _as_full(block: SharingAttentionBlock, options: Gemma4Options) -> SharingAttentionBlock:
    size = options.full_head_size or block.head_size
    pairs = int(options.full_rope_share * size // 2)
    return replace(
        block,
        head_size=size,
        num_query_groups=options.full_num_query_groups or block.num_query_groups,
        head_norm=block.head_norm and replace(block.head_norm, width=size),
        rope=block.rope and Rope(size, block.rope.theta, block.rope.scaling, pairs),
        keys_are_values=options.keys_are_values,
    )
