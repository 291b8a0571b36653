"""Scores a declared objective, whose loss is one of whole rows."""

import torch
from torch import Tensor

from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import IGNORED_LABEL, MicroBatch
from launcher.model.loss.weighted import WeightedLosses
from launcher.options.objective import Answers, Objective
from launcher.planning.activation_memory import holds_logits
from launcher.schema import Config
from launcher.train.objectives.base import Mean, Score, Scorer
from launcher.train.objectives.whole_rows import in_rows


class RowScorer(Scorer):
    """The mean over rows. A batch holds the samples of a row one after the other."""

    metric_names = None
    scores_whole_rows = True

    def __init__(self, config: Config, objective: Objective) -> None:
        self.objective, self.context_ranks = objective, config.parallel.context
        self.samples_in_row = config.finetune.samples_in_row
        self.title = f"finetune={config.finetune.name}: its loss"
        self.token_losses = WeightedLosses(holds_logits(config))

    def expected_count(self, batch: MicroBatch) -> float:
        return len(_row_ids(batch)) / self.context_ranks

    def frozen_values(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """Each sample's log-probability, which the trained model is scored by too."""
        losses = in_rows(self.token_losses(chunk, hidden, batch), batch)
        return -losses.sum(dim=1).view(-1, self.samples_in_row)

    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        row_ids, loaded = _row_ids(batch), batch.batch

        def by_row(values: Tensor) -> Tensor:
            """Fillers come last, and are left out."""
            values = values.reshape(-1, self.samples_in_row)[: len(row_ids)].squeeze(1)
            return values.to(hidden.device, non_blocking=True)

        answers = Answers(
            log_probability=by_row(self.frozen_values(chunk, hidden, batch)),
            frozen_log_probability=by_row(self.frozen[row_ids]) if self.objective.frozen else None,
            length=by_row((loaded["labels"] != IGNORED_LABEL).sum(dim=1).float()),
            columns={name: by_row(loaded[name][:, 0]) for name in self.objective.columns},
        )
        match self.objective.loss(answers):
            case (losses, dict() as metrics):
                self.check_metric_names(metrics)
                means = {name: self._mean(name, each, row_ids) for name, each in metrics.items()}
                return Score(self._mean("the losses", losses, row_ids), means)
        raise self.error("must return (losses, metrics), the metrics as a dict, by name")

    def evaluate(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Score:
        """Without token accuracy, as some of the labels are those of answers to avoid."""
        return self.score(chunk, hidden, batch, None)

    def _mean(self, name: str, values: object, row_ids: Tensor) -> Mean:
        if not isinstance(values, Tensor) or values.shape != row_ids.shape:
            raise self.error(f"must give {name} as a tensor with one value for each row")
        total = values.to(torch.float32).sum()
        return Mean(total, total.new_full((), len(row_ids)))


def _row_ids(batch: MicroBatch) -> Tensor:
    """On the host, and without the fillers."""
    ids = batch.batch["document_ids"][:, 0]
    return ids[ids >= 0]
