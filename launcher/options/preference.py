"""DPO and its relatives: losses on a chosen and a rejected answer to the same prompt."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from launcher.options.base import AnyCase, NonNegative, Positive, Section
from launcher.options.objective import Answers, FrozenModel, ModelPath, Objective

if TYPE_CHECKING:
    from torch import Tensor


def _below_half(share: float) -> float:
    if share >= 0.5:
        raise ValueError("it must be below 0.5, or the chosen answers are not preferred")
    return share


class PreferenceOptions(Section):
    """The loss on a pair of a chosen and a rejected answer."""

    loss: Annotated[Literal["sigmoid", "hinge", "ipo", "simpo"], AnyCase] = Field(
        "sigmoid", description="sigmoid is DPO's own. simpo needs no reference."
    )
    beta: Positive = Field(0.1, description="Higher keeps the model nearer to its reference.")
    label_smoothing: Annotated[NonNegative, AfterValidator(_below_half)] = Field(
        0.0,
        description="Under sigmoid, the share of pairs in which chosen and rejected are assumed "
        "to be swapped.",
    )
    sft_weight: NonNegative = Field(
        0.0, description="Adds this times the chosen answer's mean cross-entropy."
    )
    gamma: NonNegative = Field(0.5, description="Under simpo, the margin to aim for.")
    reference: ModelPath = Field(
        None,
        description="A run, a checkpoint, a Hugging Face folder or a hub id. "
        "null: the run's first weights.",
    )

    @property
    def objective(self) -> Objective:
        reference = FrozenModel("finetune.preference.reference", self.reference)
        return Objective(
            self.pair_losses,
            reads="pairs",
            frozen=None if self.loss == "simpo" else reference,
            # The loss is soon met, and then only moves the model off its reference.
            rate_share=0.1,
            summary=f"{self.loss}, beta {self.beta:g}",
        )

    def pair_losses(self, answers: Answers) -> tuple["Tensor", dict[str, "Tensor"]]:
        from torch.nn.functional import logsigmoid

        beta, smoothing = self.beta, self.label_smoothing
        sums, frozen = answers.log_probability, answers.frozen_log_probability
        gains = sums / answers.length if frozen is None else sums - frozen
        margins = beta * _lead_of_chosen(gains)
        match self.loss:
            case "sigmoid":
                losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
            case "hinge":
                losses = (1 - margins).relu()
            case "ipo":
                losses = (_lead_of_chosen(gains / answers.length) - 1 / (2 * beta)).square()
            case "simpo":
                losses = -logsigmoid(margins - self.gamma)
        losses = losses - self.sft_weight * sums[:, 0] / answers.length[:, 0]
        return losses, {"reward_margin": margins, "reward_accuracy": margins > 0}


def _lead_of_chosen(values: "Tensor") -> "Tensor":
    return values[:, 0] - values[:, 1]
