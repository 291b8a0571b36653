"""Distillation: the model learns a teacher's distribution over each next token."""

from typing import Annotated

from pydantic import Field

from launcher.options.base import Count, NonNegative, Positive, Section
from launcher.options.objective import ModelPath, Teacher, TokenObjective


class DistillOptions(Section):
    """The loss weight * T^2 * KL(teacher, student) + (1 - weight) * cross-entropy."""

    teacher: ModelPath = Field(
        None,
        description="A hub id, a Hugging Face folder, a PEFT adapter, a run or a checkpoint. "
        "It needs the student's tokenizer.",
    )
    temperature: Positive = Field(1.0, description="T, which divides both models' logits.")
    weight: Annotated[NonNegative, Field(le=1)] = Field(
        0.5,
        description="The weight of the KL in the loss. The cross-entropy with the data's tokens "
        "gets 1 minus this.",
    )
    top_k: Count | None = Field(
        64,
        description="How many of the teacher's likeliest tokens are stored. All other tokens "
        "together count as one outcome. null: the whole vocabulary.",
    )
    trust_remote_code: bool = Field(
        False,
        description="Run the teacher on transformers' layers, with the code that it brings.",
    )

    @property
    def objective(self) -> TokenObjective:
        kept = "all tokens" if self.top_k is None else f"top {self.top_k}"
        return TokenObjective(
            Teacher("finetune.distill.teacher", self.teacher),
            summary=f"distillation, weight {self.weight:g}, T {self.temperature:g}, {kept}",
        )
