"""The interface of a scorer, which computes an objective on a rank, and the default one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from launcher.errors import UserError
from launcher.files.metrics import LOOP_KEYS, is_metric_name
from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import MicroBatch
from launcher.model.loss.predictions import losses_and_hits


@dataclass(frozen=True)
class Mean:
    """A micro-batch's part of a mean. Both are fp32 scalars on the model's device."""

    total: Tensor
    count: Tensor

    def detached(self) -> "Mean":
        return Mean(self.total.detach(), self.count.detach())


@dataclass(frozen=True)
class Score:
    """What a scorer makes of one micro-batch.

    A step's loss, and each metric, is the sum of the totals over the sum of the counts in the
    global batch. Only the loss's total needs a gradient.
    """

    loss: Mean
    metrics: Mapping[str, Mean] = field(default_factory=dict)
    # Only in an evaluation: the share of the labels that are the model's likeliest token.
    token_accuracy: Mean | None = None

    def detached(self) -> "Score":
        """The same values, without the graph that would keep activations alive."""
        metrics = {name: mean.detached() for name, mean in self.metrics.items()}
        return Score(self.loss.detached(), metrics)


class Scorer(ABC):
    """Turns the last stage's hidden states into a loss and named metrics."""

    # The names in each Score's `metrics`. None: they are known only from the first Score.
    metric_names: tuple[str, ...] | None = ()
    # Whether each context rank gives the Score of the whole rows, and not that of its share.
    scores_whole_rows: bool = False
    # Whether the ranks' `expected_count` add up to exactly the loss's count.
    knows_count: bool = True
    # What an error calls the user's function.
    title: str
    # [row id, value] on the host: the frozen model's `frozen_values`, set before the first step.
    frozen: Tensor

    def expected_count(self, batch: MicroBatch) -> float:
        """This context rank's share of the loss's count, from what the host knows before forward.

        Gradients are divided by its sum as they are made. If the real count turns out to be
        another, the update corrects for that.
        """
        return len(batch.labels)

    @abstractmethod
    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        """It should not make the host wait for the device.

        `gradient_scale` is what backward will multiply the loss's total by. None: no backward.
        """

    def evaluate(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Score:
        """The score of held-out data."""
        _, hits = losses_and_hits(chunk, hidden, batch)
        return replace(self.score(chunk, hidden, batch, None), token_accuracy=_mean_of(hits))

    def frozen_values(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """[row, value]: what is stored of the objective's frozen model, where `chunk` is that."""
        raise NotImplementedError

    def check_metric_names(self, names: Iterable[object]) -> None:
        for name in names:
            if not is_metric_name(name):
                raise self.error(
                    f"cannot name a metric {name!r}. Use letters, digits and _, do not start with "
                    f"val_ or test_ or end in _ema, and avoid {', '.join(LOOP_KEYS)}"
                )

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.title} {problem}.")


class NextTokenScorer(Scorer):
    """The mean cross-entropy of the labelled tokens."""

    def score(
        self, chunk: Gpt, hidden: Tensor, batch: MicroBatch, gradient_scale: Tensor | None
    ) -> Score:
        # Every token weighs the same, so the output layer can take its gradients in this pass.
        return Score(_mean_of(chunk.token_losses(hidden, batch, gradient_scale)))

    def evaluate(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Score:
        losses, hits = losses_and_hits(chunk, hidden, batch)
        return Score(_mean_of(losses), token_accuracy=_mean_of(hits))


def _mean_of(values: Tensor) -> Mean:
    return Mean(values.sum(), values.new_full((), len(values)))
