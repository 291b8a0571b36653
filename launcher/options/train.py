"""The `train` section: a run's length, batch, device and evaluation."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from launcher.options.base import (
    AnyCase,
    Count,
    FunctionReference,
    Index,
    Items,
    Number,
    OffMeansNone,
    PathText,
    Positive,
    Section,
)
from launcher.options.batch_sizes import BatchSizes
from launcher.options.stages import rising_stages
from launcher.options.traits import (
    FREE_ON_RESUME,
    INCIDENTAL,
    REFILLABLE,
    RUN_LENGTH,
    TRAINING_ONLY,
    UNSET,
    Filled,
    Follows,
    IfAbsent,
)


def step_at_share(share: float, total_steps: int, first_step: int) -> int:
    """Of the steps after `first_step`, where a branch begins."""
    return first_step + max(1, round(share * (total_steps - first_step)))


class TrainOptions(Section):
    """Length, batch, device and evaluation."""

    steps: Annotated[Count | None, RUN_LENGTH] = Field(
        None, description="Updates to run. Give this, `epochs` or `tokens`."
    )
    epochs: Annotated[Positive | None, RUN_LENGTH] = Field(
        None, description="Passes over the data."
    )
    tokens: Annotated[Count | None, RUN_LENGTH] = Field(
        None, description="Tokens of text to train on, such as 1e12, rounded up to a whole step."
    )
    micro_batch_size: Annotated[Filled[Count], FREE_ON_RESUME, REFILLABLE] = Field(
        UNSET, description="Rows in one forward pass. null: chosen to divide the global batch."
    )
    global_batch_size: Annotated[Filled[Count], Follows("train.batch_schedule")] = Field(
        UNSET,
        description="Rows in one update, over all ranks. null: the largest of `batch_schedule`, "
        "or chosen to suit the model.",
    )
    batch_schedule: Annotated[Items[Items[Count]] | None, TRAINING_ONLY] = Field(
        None,
        description="A global batch that changes during the run: [[from_step, "
        "global_batch_size], ...], starting at step 1.",
    )
    skip_spikes: Annotated[Number | None, TRAINING_ONLY] = Field(
        None,
        description="Leave out an update whose gradient norm is over this many times the recent "
        "median, or whose loss or gradient is not finite. null: spikes are only reported.",
    )
    skip_steps: Annotated[Items[Count] | None, TRAINING_ONLY] = Field(
        None, description="Steps whose batch is passed over, with no forward pass and no update."
    )
    seed: Index = Field(1234, description="Seeds the weights, the data order and dropout.")
    device: Annotated[Literal["auto", "cpu", "cuda", "npu"], AnyCase, FREE_ON_RESUME] = Field(
        "auto", description="auto takes CUDA, then NPU, then CPU."
    )
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16", "fp8"], AnyCase] = Field(
        "auto",
        description="auto is fp32 on CPU and bf16 elsewhere. "
        "fp8 is bf16 with the layers' matmuls in FP8.",
    )
    loss_scale: Literal["auto"] | Positive | None = Field(
        None, description="A number is static and auto is dynamic. null: auto in fp16, else none."
    )
    initial_loss_scale: Positive | None = Field(
        None, description="Where a dynamic scale starts. null: 65536."
    )
    recompute: Annotated[Literal["none", "selective", "full"], OffMeansNone, FREE_ON_RESUME] = (
        Field("none", description="Recompute attention (selective) or whole layers to save memory.")
    )
    compile: Annotated[Literal["auto"] | bool, FREE_ON_RESUME] = Field(
        "auto", description="Compile each layer whole, with torch.compile. auto: on CUDA."
    )
    eval_every: Annotated[Index | None, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        None,
        description="Steps between evaluations. 0: only after the last step. null: 5 times a run.",
    )
    eval_rows: Annotated[Count | None, FREE_ON_RESUME, REFILLABLE, IfAbsent(None)] = Field(
        None,
        description="Most rows in an evaluation, for each source. "
        "null: 320, unless `eval_batches` is given.",
    )
    eval_batches: Annotated[Filled[Index], FREE_ON_RESUME, REFILLABLE] = Field(
        UNSET,
        description="The limit on an evaluation's rows as a number of global batches, in "
        "place of `eval_rows`. 0: no evaluation.",
    )
    tasks: Annotated[Items[str], FREE_ON_RESUME, TRAINING_ONLY] = Field(
        (), description="Multiple-choice tasks of lm-eval, to score at each evaluation."
    )
    tasks_include_path: Annotated[PathText | None, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        None, description="A folder with the YAML files of your own tasks."
    )
    tasks_num_fewshot: Annotated[Index | None, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        None, description="Solved examples before each question. null: each task's own number."
    )
    tasks_limit: Annotated[Count | None, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        None, description="Score only the first so many questions of each task."
    )
    tasks_chat_template: Annotated[bool, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        False, description="Put the tasks' questions into the chat template."
    )
    early_stop: Annotated[Count | None, FREE_ON_RESUME, TRAINING_ONLY] = Field(
        None,
        description="Finish after this many evaluations in a row without a gain in "
        "`checkpoint.best_metric`.",
    )
    stop_after_steps: Annotated[Count | None, INCIDENTAL, TRAINING_ONLY] = Field(
        None, description="Save and exit 0 at this step. The schedule is unchanged."
    )
    stop_after_share: Annotated[
        Annotated[Positive, Field(lt=1)] | None, INCIDENTAL, TRAINING_ONLY
    ] = Field(None, description="Evaluate, save and exit 0 after this share of the run's steps.")
    time_limit_minutes: Annotated[Positive | None, INCIDENTAL, TRAINING_ONLY] = Field(
        None, description="Save and exit 0 after this much wall time."
    )
    max_restarts: Annotated[Index, INCIDENTAL, TRAINING_ONLY] = Field(
        3,
        description="How often in a row the run restarts after a dead or hung rank. A new "
        "checkpoint resets the count. A single CPU rank restarts only if you set this.",
    )
    loss: FunctionReference | None = Field(
        None, description="package.module:function that returns a loss sum and a count."
    )
    callbacks: Annotated[Items[FunctionReference], FREE_ON_RESUME, TRAINING_ONLY] = Field(
        (), description="package.module:Class of each `launcher.Callback` to call."
    )

    @field_validator("callbacks")
    @classmethod
    def _each_is_named_once(cls, references: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(references)) < len(references):
            raise ValueError("a class is named twice. For a second one, make a subclass")
        return references

    @field_validator("batch_schedule", mode="wrap")
    @classmethod
    def _stages_are_rising_pairs(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        return rising_stages(given, validate, "global_batch_size")

    @field_validator("skip_spikes", mode="wrap")
    @classmethod
    def _is_a_multiple(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(given, bool):
            raise ValueError("give a multiple of the median gradient norm, such as 10, or null")
        if (factor := validate(given)) is not None and factor <= 1:
            raise ValueError(
                "it is a multiple of the median gradient norm, so it must be above 1. Try 10"
            )
        return factor

    @property
    def most_evaluated_rows(self) -> int:
        """Of each source."""
        return self.eval_rows or self.eval_batches * self.global_batch_size

    @property
    def task_keys(self) -> list[str]:
        """Those that shape `tasks`."""
        return [key for key in type(self).model_fields if key.startswith("tasks_")]

    def planned_steps(self, seq_length: int) -> int | None:
        """Of a run that never changes. None for a length in epochs, which needs the data."""
        if self.tokens is None:
            return self.steps
        return math.ceil(self.batch_sizes.steps_for(Fraction(self.tokens, seq_length)))

    def compiles_on(self, device: str) -> bool:
        return device == "cuda" if self.compile == "auto" else self.compile

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(self.batch_schedule or [(1, self.global_batch_size)])

    @property
    def effective_loss_scale(self) -> Literal["auto"] | float | None:
        return self.loss_scale or ("auto" if self.precision == "fp16" else None)
