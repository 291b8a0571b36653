"""The `checkpoint` section: saving, resuming and first weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from launcher.options.base import (
    AnyCase,
    Count,
    Index,
    Items,
    NamePattern,
    PathText,
    Positive,
    Section,
)
from launcher.options.stages import is_multiple
from launcher.options.store_url import MirrorUrl
from launcher.options.traits import (
    FREE_ON_RESUME,
    INCIDENTAL,
    ONE_START,
    RUN_LENGTH,
    UNSET,
    Filled,
    IfAbsent,
)


class CheckpointOptions(Section):
    """Saving, resuming, and starting from another run."""

    every: Annotated[Index, INCIDENTAL] = Field(
        500,
        description="Steps between checkpoints. 0: no saves by step count, except after the "
        "last step.",
    )
    every_minutes: Annotated[Positive | None, INCIDENTAL] = Field(
        30.0,
        description="Also save when this long has passed since the last checkpoint. Such a "
        "checkpoint is pruned once there is a newer one. null: never.",
    )
    keep: Annotated[Count | None, INCIDENTAL] = Field(
        2, description="Newest checkpoints to keep. null: all."
    )
    keep_every: Annotated[Count | None, INCIDENTAL] = Field(
        None, description="Also save at each multiple of this step, and never prune those."
    )
    keep_best: Annotated[Filled[bool], INCIDENTAL, IfAbsent(False)] = Field(
        UNSET,
        description="Keep the checkpoint of the best evaluation as checkpoints/best. null: on "
        "in a fine-tune, and under `train.early_stop`.",
    )
    best_metric: Annotated[str, FREE_ON_RESUME] = Field(
        "val_loss", description="The figure of metrics.jsonl that says which evaluation is best."
    )
    best_mode: Annotated[Literal["auto", "min", "max"], AnyCase, FREE_ON_RESUME] = Field(
        "auto", description="auto: min for a loss, and max for an accuracy, a match or a margin."
    )
    async_save: Annotated[bool, INCIDENTAL] = Field(
        False, description="Write in the background while training goes on."
    )
    mirror: Annotated[MirrorUrl | None, INCIDENTAL] = Field(
        None,
        description="A URL such as s3://BUCKET/runs/NAME. The run is copied there in the "
        "background, and resumes from there when `run_dir` lacks its last checkpoint.",
    )
    mirror_wait_minutes: Annotated[Positive, INCIDENTAL] = Field(
        30.0, description="How long a run that has ended waits for its last copy to `mirror`."
    )
    allow_changes: Annotated[Items[str], INCIDENTAL, ONE_START] = Field(
        (), description="Keys or sections that may differ from the checkpoint's on resume."
    )
    init_from: PathText | None = Field(
        None, description="A run or checkpoint folder whose shape and weights start this run."
    )
    init_weights: Annotated[Literal["raw", "ema"], AnyCase] = Field(
        "raw", description="Which weights `init_from` takes."
    )
    branch_from: Annotated[PathText | None, FREE_ON_RESUME] = Field(
        None,
        description="Another run's checkpoint, which this run goes on from with its optimizer "
        "state and data position.",
    )
    branch_steps: Annotated[Count | None, RUN_LENGTH] = Field(
        None, description="Steps to train after `branch_from`. It sets `train.steps`."
    )
    allow_unused: Annotated[Items[NamePattern] | None, FREE_ON_RESUME] = Field(
        None,
        description="Regular expressions for trained tensors that the model may leave out, as "
        "under a `model.spec`.",
    )
    load_optimizer: Annotated[bool, ONE_START] = Field(
        True, description="false resumes with new optimizer state."
    )

    @model_validator(mode="after")
    def _best_has_a_direction(self) -> Self:
        if self.lower_is_better is None:
            raise ValueError(f"best_mode: say whether {self.best_metric} is best at its min or max")
        return self

    @property
    def lower_is_better(self) -> bool | None:
        if self.best_mode != "auto":
            return self.best_mode == "min"
        words = set(self.best_metric.partition("/")[0].split("_"))
        if words & {"acc", "accuracy", "match", "margin"}:
            return False
        return True if words & {"loss", "perplexity"} else None

    def keeps_for_good(self, step: int) -> bool:
        return is_multiple(step, self.keep_every)
