"""Forward and backward over one step's micro-batches, on Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from torch import Tensor

from launcher.data.batches.loader import Batch
from launcher.devices.kernels import kernels_for
from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import Arranger, MicroBatch
from launcher.model.inputs.shared_prompts import arrange_pairs, can_share_prompts
from launcher.model.layers.handovers import StageCrossing
from launcher.model.layers.random_streams import seed_streams
from launcher.model.linear import fp8
from launcher.train.objectives import choose_scorer
from launcher.train.objectives.base import Score
from launcher.train.ranks.stragglers import Stragglers
from launcher.train.state.local_model import LocalModel
from launcher.train.step.added_loss import AddedLoss
from launcher.train.step.balancing import Balancing
from launcher.train.step.indexer_loss import IndexerLoss
from launcher.train.step.mtp_loss import MtpLoss
from launcher.train.step.totals import Adder, Totals, on_device
from launcher.train.step.unreached import warn_of_unreached_parameters
from launcher.weights.seeded import derived_seed


class Passes:
    """Runs this rank's part of the model and the objective over a step's batches."""

    def __init__(self, state: LocalModel) -> None:
        config, parallel = state.config, state.config.parallel
        self.state, self.device = state, state.rank.device
        self.schedule = get_forward_backward_func()
        self.scorer = choose_scorer(config)
        self.adder = Adder(state.rank, self.scorer, parallel.context)
        moe, mtp, scaling = config.model.moe, config.model.mtp, config.model.rope_scaling
        self.balancing = None if moe is None else Balancing(state, moe)
        self.side_loss: MtpLoss | AddedLoss | None = None
        if mtp and mtp.num_layers:
            self.side_loss = MtpLoss(mtp, state.rank)
        elif config.model.is_on_transformers and state.chunks[0].runner.adds_loss:
            self.side_loss = AddedLoss(state.rank)
        weight = config.model.indexer and config.model.indexer.loss_weight
        self.indexer_loss = IndexerLoss(state, weight) if weight else None
        self.rows_sent_for_one = StageCrossing(config).rows_for_one if parallel.pipeline > 1 else 1
        self.arranger = Arranger(
            self.device,
            drops_padding=config.finetune.variable_seq_lengths or config.model.is_on_transformers,
            marks_padding=moe is not None or self.indexer_loss is not None,
            marks_samples=bool(
                (moe and moe.sample_loss_weight) or (scaling and scaling.type == "longrope")
            ),
            context_rank=parallel_state.get_context_parallel_rank(),
            context_ranks=parallel.context,
            share_multiple=parallel.tensor if parallel.sequence else 1,
            needs_equal_lengths=parallel.virtual_pipeline > 1,
        )
        self.shares_prompts = can_share_prompts(config)
        self.batch_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        self.speaks_for_replica = (
            parallel_state.get_tensor_model_parallel_rank() == 0
            and parallel_state.get_pipeline_model_parallel_rank() == parallel.pipeline - 1
        )
        self.stragglers = Stragglers(state.rank, parallel_state.get_pipeline_model_parallel_rank())
        self.loss_scale = 1.0
        state.chunks[0].config.grad_scale_func = lambda loss: loss * self.loss_scale
        self._is_training = True
        self._looks_for_unreached = (
            config.may_have_users_layers and not config.model.is_on_transformers
        )
        # Now, so that no kernel's trial runs in the middle of a step.
        kernels_for(self.device, state.dtype)
        if config.train.compiles_on(self.device.type) and not config.model.is_on_transformers:
            # Not at the top, because torch's compiler takes seconds to import.
            from launcher.model.compiling.chunk import CompiledLayers

            state.replicas.wait_for_weights_by_layer()
            for chunk in state.chunks:
                chunk.compiled_layers = CompiledLayers(chunk, config, self.device)

    def train(
        self,
        batches: Sequence[Batch],
        step: int,
        loss_scale: float,
        flags: Callable[[], Sequence[bool]] = tuple,
    ) -> Totals:
        """Leaves `loss_scale / divisor` times the gradient of the loss sum in the buffers."""
        micro_batches = self._arrange(batches, self.state.config.model.num_mtp_layers)
        self._set_training(True)
        self.loss_scale = loss_scale
        divisor = self._divisor(micro_batches, step)
        self._reseed(step)
        self.state.replicas.zero_gradients()
        if self.balancing is not None:
            self.balancing.begin_step(micro_batches)
        if self.side_loss is not None:
            labels = self._global_count(sum(len(batch.labels) for batch in micro_batches))
            self.side_loss.begin_step(divisor, labels)
        if self.indexer_loss is not None:
            tokens = sum(int(batch.batch["lengths"].sum()) for batch in micro_batches)
            count = self._global_count(tokens / self.arranger.context_ranks)
            self.indexer_loss.begin_step(loss_scale * self.batch_group.size() / count)
        # Megatron averages gradients over the ranks, and we want their sum.
        loss_weight = self.batch_group.size() / divisor
        scores = self._run(micro_batches, loss_weight)
        if self._looks_for_unreached:
            self._looks_for_unreached = False
            warn_of_unreached_parameters(self.state, step)
        figures = {} if self.balancing is None else self.balancing.end_step()
        if self.side_loss is not None:
            figures |= self.side_loss.end_step()
        if self.indexer_loss is not None:
            figures |= self.indexer_loss.end_step()
        totals = self._totals(scores, micro_batches, divisor, flags(), figures)
        self.stragglers.end_step()
        return totals

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        """Forward alone, without dropout."""
        self._set_training(False)
        return self._forward_only(self._arrange(batches))

    @torch.no_grad()
    def outputs(
        self,
        batches: Sequence[Batch],
        read: Callable[[Gpt, Tensor, MicroBatch], Tensor],
        are_plain_rows: bool = False,
    ) -> list[Tensor]:
        """What `read` makes of each batch's hidden states, on one rank of each replica.

        `are_plain_rows` says that they are no pairs, whatever the run's own data is.
        """

        def forward(stream: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Any]:
            batch = next(stream)
            return model(batch), lambda hidden, non_loss_data: read(model.module, hidden, batch)

        self._set_training(False)
        options = {"forward_only": True, "collect_non_loss_data": True}
        arrange = self.arranger.arrange_step if are_plain_rows else self._arrange
        found = self._run_schedule(arrange(batches), forward, **options)
        return found if self.speaks_for_replica and self.arranger.context_rank == 0 else []

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        """For rows of other shapes, whose graphs would count towards the compiler's limit."""
        compiled = [getattr(chunk, "compiled_layers", None) for chunk in self.state.chunks]
        for layers in filter(None, compiled):
            layers.is_paused = True
        try:
            yield
        finally:
            for layers in filter(None, compiled):
                layers.is_paused = False

    def _arrange(self, batches: Sequence[Batch], tokens_ahead: int = 0) -> list[MicroBatch]:
        if self.shares_prompts:
            return arrange_pairs(self.arranger, batches)
        return self.arranger.arrange_step(batches, tokens_ahead)

    def _divisor(self, micro_batches: Sequence[MicroBatch], step: int) -> Tensor:
        """The loss's count over the global batch, as well as it can be known before backward."""
        if not self.scorer.knows_count and (self.balancing or self.side_loss or self.indexer_loss):
            # Their losses have counts of their own, so a correction after backward would skew them.
            self._reseed(step)
            exact_count = self._forward_only(micro_batches).count
            return on_device([exact_count or 1.0], self.device)
        return self._global_count(sum(map(self.scorer.expected_count, micro_batches)))

    def _global_count(self, own_count: float) -> Tensor:
        count = on_device([own_count], self.device)
        if self.batch_group.size() > 1:
            dist.all_reduce(count, group=self.batch_group)
        return count.clamp_(min=1)

    @torch.no_grad()
    def _forward_only(self, micro_batches: Sequence[MicroBatch]) -> Totals:
        scores = self._run(micro_batches, loss_weight=None)
        return self._totals(scores, micro_batches, on_device([1], self.device), (), {})

    def _set_training(self, is_training: bool) -> None:
        if is_training != self._is_training:
            self._is_training = is_training
            for model in self.state.replicas.models:
                model.train(is_training)

    def _reseed(self, step: int) -> None:
        """Dropout depends on the seed, the step and the rank alone, so it has no state to save."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        seed = derived_seed(self.state.config.train.seed, step, self.batch_group.rank(), stage)
        seed_streams(seed)

    def _run(self, micro_batches: Sequence[MicroBatch], loss_weight: Tensor | None) -> list[Score]:
        """Forward, and backward from `loss_weight` times the loss sum if that is given."""
        forward = partial(self._forward, loss_weight, len(micro_batches))
        return self._run_schedule(micro_batches, forward, forward_only=loss_weight is None)

    def _run_schedule(
        self, micro_batches: Sequence[MicroBatch], forward: Callable[..., Any], **options: bool
    ) -> list[Any]:
        models = self.state.replicas.models
        rows, width = micro_batches[0].input_ids.shape
        streams = [iter(micro_batches) for _ in models]
        with fp8.keeping_weights(len(micro_batches) > 1):
            return self.schedule(
                forward_step_func=forward,
                data_iterator=streams if len(models) > 1 else streams[0],
                model=models,
                num_microbatches=len(micro_batches),
                seq_length=width * self.arranger.context_ranks,
                micro_batch_size=rows * self.rows_sent_for_one,
                **options,
            )

    def _forward(
        self,
        loss_weight: Tensor | None,
        micro_batch_count: int,
        stream: Iterator[MicroBatch],
        model: Any,
    ) -> tuple[Tensor, Any]:
        """Megatron's forward step: the output, and what the last stage makes a loss of it with."""
        batch = next(stream)

        def loss_of(output: Tensor) -> tuple[Tensor, Tensor, Score]:
            hidden, *ahead = output.chunk(1 + len(batch.ahead)) if batch.ahead else [output]
            # Megatron divides the loss by the second value, and by the number of micro-batches.
            one = torch.tensor(1, dtype=torch.int)
            if loss_weight is None:
                if self._is_training:
                    score = self.scorer.score(model.module, hidden, batch, None)
                else:
                    score = self.scorer.evaluate(model.module, hidden, batch)
                return score.loss.total.clone(), one, score  # a copy, as it divides in place
            gradient_scale = loss_weight * self.loss_scale
            with self.stragglers.timing():
                score = self.scorer.score(model.module, hidden, batch, gradient_scale)
            total = score.loss.total
            if self.side_loss is not None:
                total = total + self.side_loss.total(
                    model.module, ahead, batch.ahead, gradient_scale
                )
            return total * (loss_weight[0] * micro_batch_count), one, score.detached()

        if loss_weight is None:
            return model(batch), loss_of
        with self.stragglers.timing(batch.input_ids.numel()):
            return model(batch), loss_of

    def _totals(
        self,
        scores: list[Score],
        micro_batches: Sequence[MicroBatch],
        divisor: Tensor,
        flags: Sequence[bool],
        figures: dict[str, Tensor],
    ) -> Totals:
        tokens = 0
        if self.speaks_for_replica and self.arranger.context_rank == 0:
            tokens = sum(int(batch.batch["lengths"].sum()) for batch in micro_batches)
        own_scores = scores if self.speaks_for_replica else []
        return self.adder.add_up(own_scores, tokens, divisor, flags, figures)
