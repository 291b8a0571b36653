"""The model: Megatron's embedding and block of layers, and a loss in place of the logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_block import (
    TransformerBlock,
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from launcher.engine.gradient_hooks import phase
from launcher.families.blocks import AttentionBlock, LatentAttentionBlock
from launcher.families.description import OUTPUT, Layer
from launcher.families.standard import StandardBlocks
from launcher.model.attention import RowLayout, spans
from launcher.model.attention.rope import RopeAngles
from launcher.model.inputs.micro_batch import MicroBatch
from launcher.model.layers.additions import complete_layer
from launcher.model.layers.embedding import WordEmbedding
from launcher.model.layers.handovers import Carrier, StageCrossing, joined
from launcher.model.layers.mtp import MultiTokenPrediction
from launcher.model.layers.norms import Norm
from launcher.model.loss.output_layer import OutputLayer
from launcher.model.spec import block_spec
from launcher.schema import Config

MTP_EMBEDDING = "predictor.embedding.weight"


class Gpt(LanguageModule):
    """One pipeline stage, or one interleaved chunk of it. `specs` are those of all layers."""

    # Megatron's schedules ask for it.
    model_type = ModelType.encoder_or_decoder
    # A `CompiledLayers`, under `train.compile`.
    compiled_layers: Any = None

    def __init__(
        self, config: Any, specs: list[Any], run: Config, device: torch.device, chunk: int | None
    ) -> None:
        groups = ProcessGroupCollection.use_mpu_process_groups()
        super().__init__(config, groups)
        model, description = run.model, run.description
        self.vp_stage, self.tensor_group = chunk, groups.tp
        self.pre_process = parallel_state.is_pipeline_first_stage(False, chunk)
        self.post_process = parallel_state.is_pipeline_last_stage(False, chunk)
        self.exchanges_heads = run.parallel.exchanges_heads
        self.crossing, self.first_handovers = StageCrossing(run), description.handovers[0]
        self.embedding_scale = model.hidden_size**0.5 if model.scale_embeddings else 1.0
        self.logit_scale = 1 / model.width_multiplier
        # The local names under which a later stage holds the first stage's embedding again.
        self.embedding_copies = {OUTPUT} if model.tie_embeddings else set()
        # That of the model's keys, which Megatron's attention and a user's are given.
        self.rope = StandardBlocks(model, run.megatron).rope()
        attentions = AttentionBlock | LatentAttentionBlock
        ropes = [block.rope for block in description.blocks() if isinstance(block, attentions)]
        ropes += [
            each.query_rope for each in description.blocks() if isinstance(each, AttentionBlock)
        ]
        self.ropes = {rope: RopeAngles(rope, device) for rope in (self.rope, *ropes) if rope}

        # In the order that a token meets them, which the gradient buffers follow.
        if self.pre_process:
            self._add_embedding(run)
        self._add_decoder(specs, run)
        if self.post_process:
            self._add_output_layer(run, device)
        if description.mtp_layers and (self.pre_process or self.post_process):
            self._add_mtp(specs[-1], description.mtp_layers)

        # Megatron sums the gradients of the first and the last stage's copies.
        is_used_twice = model.tie_embeddings or bool(description.mtp_layers)
        self.share_embeddings_and_output_weights = is_used_twice
        if is_used_twice and self.pre_process != self.post_process:
            # A bucket of its own, so that both stages shard it alike.
            self.shared_embedding_or_output_weight().shared_embedding = True

    def _add_embedding(self, run: Config) -> None:
        ranks, is_learned = run.parallel.tensor, run.model.position_embedding == "learned"
        self.embedding = LanguageModelEmbedding(
            self.config,
            vocab_size=ranks * run.description.embedding.local_shape(ranks)[0],
            max_sequence_length=run.model.max_positions,
            position_embedding_type="learned_absolute" if is_learned else "none",
            tp_group=self.tensor_group,
        )
        megatrons = self.embedding.word_embeddings
        self.embedding.word_embeddings = WordEmbedding(
            megatrons.weight, self.config, self.embedding_scale, megatrons.reduce_scatter_embeddings
        )
        self.after_embedding: Any = None
        if (block := run.description.after_embedding) is not None:
            self.after_embedding = build_module(block_spec(self.config, block), config=self.config)

    def _add_decoder(self, specs: list[Any], run: Config) -> None:
        config, first = self.config, get_transformer_layer_offset(self.config, self.vp_stage)
        self.first_layer, description = first, run.description
        own = slice(first, first + get_num_layers_to_build(config, self.vp_stage))
        self.decoder = TransformerBlock(
            config,
            TransformerBlockSubmodules(specs[own], Norm),
            pre_process=self.pre_process,
            post_process=self.post_process,
            pg_collection=self.pg_collection,
            vp_stage=self.vp_stage,
        )
        for number, module in enumerate(self.decoder.layers, start=first):
            complete_layer(module, description.layers[number], config, self.rope)
            if any(description.handovers):
                module.carrier = Carrier(module, number, run)

    def _add_output_layer(self, run: Config, device: torch.device) -> None:
        description, weight = run.description, None
        if not (description.is_tied and self.pre_process):
            shape = description.output.local_shape(run.parallel.tensor)
            weight = nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype, device=device))
            tensor_parallel.set_tensor_model_parallel_attributes(weight, True, 0, 1)
        self.output_layer = OutputLayer(
            weight, description.vocab_size, self.tensor_group, run.model.logit_soft_cap
        )

    def _add_mtp(self, spec: Any, described: Sequence[Layer]) -> None:
        """The last stage gets the layers, and needs the embedding for them."""
        config, is_tied = self.config, OUTPUT in self.embedding_copies
        if self.pre_process:
            table = self.embedding.word_embeddings.weight
        elif is_tied:
            table = self.output_weight
        else:
            table = nn.Parameter(torch.empty_like(self.output_weight))
            self.embedding_copies.add(MTP_EMBEDDING)
        if self.post_process:
            # Megatron's per-layer settings are those of the last ordinary layer.
            place = {"layer_number": len(self.decoder.layers), "vp_stage": self.vp_stage}
            layers = [build_module(spec, config=config, **place) for _ in described]
            for module, layer in zip(layers, described, strict=True):
                complete_layer(module, layer, config, self.rope)
            embedding = WordEmbedding(table, config, self.embedding_scale, config.sequence_parallel)
            # Megatron would take an attribute `mtp` for its own module.
            self.predictor = MultiTokenPrediction(config, embedding, layers)

    def numbered_layers(self) -> Iterator[tuple[int, Any]]:
        """This chunk's layers, each with its place in the description's `all_layers`."""
        yield from ((layer.layer_number - 1, layer) for layer in self.decoder.layers)
        if hasattr(self, "predictor"):
            yield from enumerate(self.predictor.layers, start=self.config.num_layers)

    def shared_embedding_or_output_weight(self) -> Any:
        """This stage's copy of the embedding."""
        if MTP_EMBEDDING in self.embedding_copies:
            return self.predictor.embedding.weight
        return super().shared_embedding_or_output_weight()

    def set_input_tensor(self, received: Tensor | list[Tensor | None] | None) -> None:
        """Megatron's schedule hands over what the stage before has sent."""
        hidden = received[0] if isinstance(received, list) else received
        self.decoder.set_input_tensor(self.crossing.as_received(hidden, self.first_layer))

    def forward(self, batch: MicroBatch) -> Tensor:
        """Hidden states. The last stage gives them for all positions, on every tensor rank.

        After them, along the positions, come those for each of `batch.ahead`.
        """
        phase.begin_forward()
        options = self._layer_options(batch)
        if self.compiled_layers is not None:
            shape = self._own_positions(batch.input_ids, dim=1).shape[::-1]
            self.compiled_layers.begin_pass(shape, options | self._padding(batch))
        hidden = self._embedded(batch) if self.pre_process else None
        hidden = self.decoder(hidden, attention_mask=None, **options, **self._padding(batch))
        if not self.post_process:
            return phase.end_forward(self.crossing.to_send(hidden))
        outputs = [self._on_every_tensor_rank(hidden)]
        for depth, ahead in enumerate(batch.ahead):
            hidden = self.predictor(
                depth, hidden, ahead.input_ids, **options, **self._padding(ahead)
            )
            outputs.append(self._on_every_tensor_rank(hidden))
        # Here, so that no objective can use its weight too early.
        self.output_layer()
        hidden = torch.cat(outputs) if batch.ahead else outputs[0]
        return phase.end_forward(hidden if self.logit_scale == 1 else hidden * self.logit_scale)

    def _embedded(self, batch: MicroBatch) -> Tensor:
        hidden = self.embedding(batch.input_ids, batch.position_ids)
        if self.after_embedding is None:
            return hidden
        return joined(hidden, self.first_handovers, self.after_embedding(batch.input_ids, hidden))

    def _layer_options(self, batch: MicroBatch) -> dict[str, Any]:
        layout = RowLayout(segments=batch.segments, natural_order=batch.natural_order)
        layout.rank_order, layout.is_padding = batch.rank_order, batch.is_padding
        if batch.natural_order is not None and not self.exchanges_heads:
            lengths = batch.segments.lengths if batch.segments else [len(batch.natural_order)]
            place = self.pg_collection.cp.rank(), self.pg_collection.cp.size()
            layout.spans = spans.of_context_rank(lengths, batch.natural_order, *place)
        if batch.segments and batch.shared_prompts is not None:
            lengths, device = batch.segments.lengths, batch.segments.device
            layout.spans = spans.of_pairs(lengths, batch.shared_prompts, device)
        options: dict[str, Any] = {"packed_seq_params": layout}
        for rope, of_rope in self.ropes.items():
            angles = of_rope.angles(batch)
            layout.ropes.by_key[rope.key] = of_rope.tables(angles, batch.position_ids)
            if rope == self.rope:
                # The form that Megatron's own attention takes.
                options["rotary_pos_emb"] = (
                    angles.repeat_interleave(2, dim=-1)
                    if self.config.rotary_interleaved
                    else torch.cat([angles, angles], dim=-1)
                )
        if (samples := batch.samples) is not None:
            layout.samples = samples._replace(numbers=self._own_positions(samples.numbers, dim=0))
        return options

    def _padding(self, batch: MicroBatch) -> dict[str, Tensor]:
        if batch.is_padding is None:
            return {}
        return {"padding_mask": self._own_positions(batch.is_padding, dim=1)}

    def _own_positions(self, values: Tensor, dim: int) -> Tensor:
        if not self.config.sequence_parallel:
            return values
        return values.chunk(self.tensor_group.size(), dim)[self.tensor_group.rank()]

    def _on_every_tensor_rank(self, hidden: Tensor) -> Tensor:
        if self.tensor_group.size() == 1:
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
        weight = self.output_weight
        return self.output_layer.token_losses(labelled, weight, batch.labels, gradient_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """[row, position, vocabulary]"""
        return self.output_layer.logits(hidden, self.output_weight).transpose(0, 1)
