"""Scores distillation, against the teacher's stored log-probabilities."""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from launcher.data.storage.teacher_store import BatchRecords, TeacherStore
from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import IGNORED_LABEL, MicroBatch
from launcher.model.loss.distillation import LossesOfLogits, StudentTargets
from launcher.model.loss.output_layer import Targets
from launcher.options.distillation import DistillOptions
from launcher.train.objectives.base import Mean, Score, Scorer


class DistillationScorer(Scorer):
    """The mean over the trained tokens, and that of each of the loss's two terms."""

    metric_names = ("kl", "cross_entropy")
    # Set before the first step.
    store: TeacherStore

    def __init__(self, options: DistillOptions) -> None:
        self.options = options

    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        records, device = BatchRecords(self.store, batch.batch), hidden.device

        def read(numbers: np.ndarray) -> tuple[Tensor, Tensor]:
            taken = records.take(numbers)
            ids, log_probabilities = taken["ids"].astype(np.int64), taken["log_probabilities"]
            return _sent(ids, device), _sent(log_probabilities.copy(), device)

        targets = StudentTargets(
            labels=batch.labels,
            read=read,
            places=_record_numbers(batch),
            terms=hidden.new_zeros(len(batch.labels), 2, dtype=torch.float32),
            temperature=self.options.temperature,
            weight=self.options.weight,
            group=parallel_state.get_tensor_model_parallel_group(),
        )
        labelled = hidden.flatten(0, 1).index_select(0, batch.labelled)
        total = losses_under(targets, chunk, labelled, gradient_scale).sum()
        count = total.new_full((), len(batch.labels))
        terms = zip(self.metric_names, targets.terms.sum(dim=0), strict=True)
        return Score(Mean(total, count), {name: Mean(term, count) for name, term in terms})


def losses_under(
    targets: Targets, chunk: Any, hidden: Tensor, gradient_scale: Tensor | None = None
) -> Tensor:
    """Of each of `hidden`, which is [position, value]."""
    if chunk.output_layer is None:
        return LossesOfLogits.apply(hidden, targets, gradient_scale)
    return chunk.output_layer.token_losses(hidden, chunk.output_weight, targets, gradient_scale)


def _record_numbers(batch: MicroBatch) -> np.ndarray:
    """For each of this rank's labels, its number among those of the loader's rows."""
    is_trained = batch.batch["labels"].numpy().ravel() != IGNORED_LABEL
    places = batch.source.numpy().T.ravel()
    places = places[(places >= 0) & is_trained[places]]
    return is_trained.cumsum()[places] - 1


def _sent(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
