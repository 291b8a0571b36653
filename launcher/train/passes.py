"""Forward and backward over one step's micro-batches, on Megatron's pipeline schedules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from torch import Tensor

from launcher.data import Batch
from launcher.devices.kernels import kernels_for
from launcher.model.micro_batch import Arranger, MicroBatch
from launcher.train.local_model import LocalModel
from launcher.train.objective import UserObjective
from launcher.weights.seeded import derived_seed


@dataclass(frozen=True)
class Totals:
    """Sums over the global batch, the same on every rank."""

    loss_sum: float
    count: float
    tokens: int
    # What the gradients were divided by. Under `train.loss` it can differ from `count`.
    divisor: float
    # For each flag, read after backward, whether any rank raised it.
    flags: tuple[bool, ...]

    @property
    def loss(self) -> float:
        return self.loss_sum / self.count if self.count else self.loss_sum


class Passes:
    def __init__(self, state: LocalModel) -> None:
        config, parallel = state.config, state.config.parallel
        self.state, self.device = state, state.rank.device
        self.schedule = get_forward_backward_func()
        self.objective = UserObjective(config.train.loss) if config.train.loss else None
        self.arranger = Arranger(
            self.device,
            drops_padding=bool(config.finetune.variable_seq_lengths),
            marks_padding=config.model.moe is not None,
            context_rank=parallel_state.get_context_parallel_rank(),
            context_ranks=parallel.context,
            share_multiple=parallel.tensor if parallel.sequence else 1,
            needs_equal_lengths=parallel.virtual_pipeline > 1,
        )
        self.batch_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        # One rank of each model replica speaks for it.
        self.reports = (
            parallel_state.get_tensor_model_parallel_rank() == 0
            and parallel_state.get_pipeline_model_parallel_rank() == parallel.pipeline - 1
        )
        self.loss_scale = 1.0
        state.chunks[0].config.grad_scale_func = lambda loss: loss * self.loss_scale
        self._is_training = True
        # Now, so that no kernel's trial runs in the middle of a step.
        kernels_for(self.device, state.dtype)

    def train(
        self,
        batches: Sequence[Batch],
        step: int,
        loss_scale: float,
        flags: Callable[[], Sequence[bool]] = tuple,
    ) -> Totals:
        """Leaves `loss_scale / divisor` times the gradient of the loss sum in the buffers."""
        micro_batches = self.arranger.arrange_step(batches)
        self._set_training(True)
        self.loss_scale = loss_scale
        if self.objective is not None and self.state.config.model.moe is not None:
            # The experts' balancing loss joins in backward, so the count must be exact by then.
            self._reseed(step)
            divisor = self._on_device([self._forward_only(micro_batches).count or 1.0])
        else:
            divisor = self._on_device([sum(len(batch.labels) for batch in micro_batches)])
            if self.batch_group.size() > 1:
                dist.all_reduce(divisor, group=self.batch_group)
            divisor.clamp_(min=1)
        self._reseed(step)
        self.state.replicas.zero_gradients()
        # Megatron averages gradients over the ranks, and we want their sum.
        sums = self._run(micro_batches, self.batch_group.size() / divisor)
        return self._totals(sums, micro_batches, divisor, flags())

    def evaluate(self, batches: Sequence[Batch]) -> Totals:
        self._set_training(False)
        return self._forward_only(self.arranger.arrange_step(batches))

    @torch.no_grad()
    def _forward_only(self, micro_batches: Sequence[MicroBatch]) -> Totals:
        return self._totals(self._run(micro_batches, None), micro_batches, self._on_device([1]), ())

    def _set_training(self, is_training: bool) -> None:
        if is_training != self._is_training:
            self._is_training = is_training
            for model in self.state.replicas.models:
                model.train(is_training)

    def _reseed(self, step: int) -> None:
        """Dropout depends on the seed, the step and the rank alone, so it has no state to save."""
        stage = parallel_state.get_pipeline_model_parallel_rank()
        seed = derived_seed(self.state.config.train.seed, step, self.batch_group.rank(), stage)
        torch.default_generator.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def _on_device(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(self.device, non_blocking=True)

    def _run(self, micro_batches: Sequence[MicroBatch], weight: Tensor | None) -> list[Tensor]:
        """Backward too, if the loss sum's `weight` is given. Gives each [sum, count]."""
        models = self.state.replicas.models
        rows, width = micro_batches[0].input_ids.shape
        streams = [iter(micro_batches) for _ in models]
        return self.schedule(
            forward_step_func=partial(self._forward, weight, len(micro_batches)),
            data_iterator=streams if len(models) > 1 else streams[0],
            model=models,
            num_microbatches=len(micro_batches),
            seq_length=width * self.arranger.context_ranks,
            micro_batch_size=rows,
            forward_only=weight is None,
        )

    def _forward(
        self, weight: Tensor | None, micro_batches: int, stream: Iterator[MicroBatch], model: Any
    ) -> tuple[Tensor, Any]:
        batch = next(stream)

        def loss_of(hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            if self.objective is None:
                scale = None if weight is None else weight * self.loss_scale
                total = model.module.token_losses(hidden, batch, scale).sum()
                report = torch.stack([total.detach(), total.new_full((), len(batch.labels))])
            else:
                total, count = self.objective(model.module, hidden, batch)
                report = torch.stack([total.detach(), count]) / self.arranger.context_ranks
            # Megatron divides by the second value, and by the number of micro-batches.
            factor = 1 if weight is None else weight[0] * micro_batches
            return total * factor, torch.tensor(1, dtype=torch.int), report

        return model(batch), loss_of

    def _totals(
        self,
        sums: list[Tensor],
        micro_batches: Sequence[MicroBatch],
        divisor: Tensor,
        flags: Sequence[bool],
    ) -> Totals:
        """One collective and one wait for the device."""
        tokens = 0
        if self.reports and self.arranger.context_rank == 0:
            tokens = sum(sum(batch.batch["lengths"].tolist()) for batch in micro_batches)
        # In two parts, because fp32 counts exactly only up to 16 million.
        totals = self._on_device([0, 0, *divmod(tokens, 4096), *flags])
        if self.reports:
            totals[:2] = torch.stack(sums).sum(0)
        self.state.rank.sum_over_ranks(totals)
        loss_sum, count, high, low, *raised, divided_by = torch.cat([totals, divisor]).tolist()
        return Totals(loss_sum, count, int(high * 4096 + low), divided_by, tuple(map(bool, raised)))
