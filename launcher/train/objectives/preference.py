"""DPO and its relatives: losses on a chosen and a rejected answer to the same prompt."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from launcher.model.gpt import Gpt
from launcher.model.micro_batch import IGNORED_LABEL, MicroBatch
from launcher.model.weighted_loss import WeightedLosses
from launcher.options.finetune import PreferenceOptions
from launcher.planning.activation_memory import holds_logits
from launcher.schema import Config
from launcher.train.objectives.base import Mean, Objective, Score
from launcher.train.objectives.whole_rows import in_rows


class PreferenceObjective(Objective):
    """The mean over pairs. Rows 2i and 2i + 1 of a batch are pair i."""

    metric_names = ("reward_margin", "reward_accuracy")
    scores_whole_rows = True

    def __init__(self, config: Config, options: PreferenceOptions) -> None:
        self.options, self.context_ranks = options, config.parallel.context
        self.token_losses = WeightedLosses(holds_logits(config))
        # [pair id, 2] on the host: the reference's log-probabilities, set before the first step.
        self.reference = torch.empty(0, 2)

    def expected_count(self, batch: MicroBatch) -> float:
        return int((batch.batch["pair_ids"] >= 0).sum()) / self.context_ranks

    def log_probabilities(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """[pair, 2]: the sum over each answer's tokens."""
        return -in_rows(self.token_losses(chunk, hidden, batch), batch).sum(dim=1).view(-1, 2)

    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        pair_ids = batch.batch["pair_ids"]
        # Fillers come last.
        pairs = int((pair_ids >= 0).sum())
        sums = self.log_probabilities(chunk, hidden, batch)[:pairs]
        lengths = (batch.batch["labels"] != IGNORED_LABEL).sum(dim=1).view(-1, 2)[:pairs].float()
        reference = torch.zeros_like(lengths)
        if self.options.needs_reference:
            reference = self.reference[pair_ids[:pairs]]
        sent = (each.to(hidden.device, non_blocking=True) for each in (reference, lengths))
        losses, margins = pair_losses(self.options, sums, *sent)
        count = sums.new_full((), pairs)
        totals = (margins.sum(), (margins > 0).float().sum())
        metrics = {
            name: Mean(total, count) for name, total in zip(self.metric_names, totals, strict=True)
        }
        return Score(Mean(losses.sum(), count), metrics)


def pair_losses(
    options: PreferenceOptions, sums: Tensor, reference: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Each pair's loss and reward margin, from [pair, 2] values of its two answers."""
    beta, smoothing = options.beta, options.label_smoothing
    gains = sums - reference if options.needs_reference else sums / lengths
    margins = beta * _lead_of_chosen(gains)
    match options.loss:
        case "sigmoid":
            losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        case "hinge":
            losses = (1 - margins).relu()
        case "ipo":
            losses = (_lead_of_chosen(gains / lengths) - 1 / (2 * beta)).square()
        case "simpo":
            losses = -logsigmoid(margins - options.gamma)
    return losses - options.sft_weight * sums[:, 0] / lengths[:, 0], margins.detach()


def _lead_of_chosen(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
