"""Megatron's GPTModel, with rope by position id and the loss in place of the output layer."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from launcher.model.attention import RowLayout
from launcher.model.embedding import WordEmbedding
from launcher.model.layers import Norm
from launcher.model.loss import OutputLayer
from launcher.model.micro_batch import MicroBatch
from launcher.model.rope import rope_frequencies
from launcher.schema import Config


class Gpt(GPTModel):
    """One pipeline stage, or one interleaved chunk of it. `specs` are those of all layers."""

    def __init__(
        self, config: Any, specs: list[Any], run: Config, device: torch.device, chunk: int | None
    ) -> None:
        model, description, tensor_ranks = run.model, run.description, run.parallel.tensor
        first = get_transformer_layer_offset(config, chunk)
        own_specs = specs[first : first + get_num_layers_to_build(config, chunk)]
        stage = {"ignore_virtual": False, "vp_stage": chunk}
        is_learned = model.position_embedding == "learned"
        super().__init__(
            config,
            TransformerBlockSubmodules(own_specs, Norm),
            vocab_size=tensor_ranks * description.embedding.local_shape(tensor_ranks)[0],
            max_sequence_length=model.max_positions,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            share_embeddings_and_output_weights=model.tie_embeddings,
            position_embedding_type="learned_absolute" if is_learned else "none",
            vp_stage=chunk,
        )
        self.frequencies = None if is_learned else rope_frequencies(model).to(device)
        self.tensor_group = parallel_state.get_tensor_model_parallel_group()
        if self.pre_process:
            self.embedding.word_embeddings = WordEmbedding(self.embedding.word_embeddings)
        if self.post_process:
            weight = self.output_layer.weight  # type: ignore[has-type]
            self.output_layer = OutputLayer(weight, description.vocab_size, self.tensor_group)

    def setup_embeddings_and_output_layer(self) -> None:
        """Megatron's also copies the tied weight between stages. The parameter table fills both."""
        if self.share_embeddings_and_output_weights:
            weight = self.shared_embedding_or_output_weight()
            if self.pre_process and self.post_process:
                weight.zero_out_wgrad = True
            else:
                # A bucket of its own, so that both stages shard it alike.
                weight.shared_embedding = True

    def forward(self, batch: MicroBatch) -> Tensor:
        """Hidden states. The last stage gives them for all positions, on every tensor rank."""
        hidden = self.embedding(batch.input_ids, batch.position_ids) if self.pre_process else None
        layout = RowLayout(segments=batch.segments, natural_order=batch.natural_order)
        options: dict[str, Any] = {}
        if self.frequencies is not None:
            angles = batch.position_ids.t().contiguous()[:, :, None, None] * self.frequencies
            layout.cos, layout.sin = angles.cos(), angles.sin()
            # The form that Megatron's own attention takes.
            options["rotary_pos_emb"] = (
                angles.repeat_interleave(2, dim=-1)
                if self.config.rotary_interleaved
                else torch.cat([angles, angles], dim=-1)
            )
        if (is_padding := batch.is_padding) is not None:
            if self.config.sequence_parallel:
                shares = is_padding.chunk(self.tensor_group.size(), dim=1)
                is_padding = shares[self.tensor_group.rank()]
            options["padding_mask"] = is_padding
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=layout, **options)
        if not self.post_process or self.tensor_group.size() == 1:
            return hidden
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden)

    @property
    def output_weight(self) -> Tensor:
        weight = self.output_layer.weight
        return self.embedding.word_embeddings.weight if weight is None else weight

    def token_losses(
        self, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None = None
    ) -> Tensor:
        labelled = hidden.flatten(0, 1)
        if len(batch.labelled) < len(labelled):
            labelled = labelled.index_select(0, batch.labelled)
        return self.output_layer(labelled, self.output_weight, batch.labels, gradient_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """[row, position, vocabulary]"""
        return self.output_layer.logits(hidden, self.output_weight).transpose(0, 1)
