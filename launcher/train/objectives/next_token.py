"""The default objective."""

from torch import Tensor

from launcher.model.gpt import Gpt
from launcher.model.micro_batch import MicroBatch
from launcher.train.objectives.base import Mean, Objective, Score


class NextTokenObjective(Objective):
    """The mean cross-entropy of the labelled tokens."""

    def expected_count(self, batch: MicroBatch) -> float:
        return len(batch.labels)

    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        # Every token weighs the same, so the output layer can take its gradients in this pass.
        total = chunk.token_losses(hidden, batch, gradient_scale).sum()
        return Score(Mean(total, total.new_full((), len(batch.labels))))
