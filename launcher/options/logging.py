"""The `logging` section: what a run records."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from launcher.options.base import (
    Count,
    Index,
    Items,
    Section,
)
from launcher.options.stages import is_pair


class LoggingOptions(Section):
    """What is recorded, and where."""

    every: Count = Field(1, description="Steps between lines of metrics.jsonl.")
    log_throughput: bool = Field(False, description="Also record TFLOP/s and MFU.")
    tensorboard: bool = Field(False, description="Write events to run_dir/tensorboard.")
    wandb: bool = Field(False, description="Log to Weights & Biases.")
    mlflow: bool = Field(False, description="Log to MLflow.")
    swanlab: bool = Field(False, description="Log to SwanLab.")
    layer_stats: Count | None = Field(
        None, description="Steps between records of each layer's weight, gradient and update norm."
    )
    profile: Annotated[Items[Count], Field(min_length=2, max_length=2)] | None = Field(
        None, description="[first_step, last_step]: write traces of them to run_dir/profile."
    )
    profile_ranks: Literal["all"] | Annotated[Items[Index], Field(min_length=1)] | None = Field(
        None, description="The ranks that `profile` traces: a list, or all. null: rank 0."
    )

    @field_validator("profile", mode="before")
    @classmethod
    def _profile_is_a_pair(cls, steps: object) -> object:
        if steps is not None and not is_pair(steps):
            raise ValueError("write it as [first_step,last_step], such as [5,7]")
        return steps

    @model_validator(mode="after")
    def _profile_is_a_range(self) -> Self:
        if self.profile is not None and self.profile[0] > self.profile[1]:
            raise ValueError("profile: it is [first_step, last_step], so put the lower first")
        if self.profile is None and self.profile_ranks is not None:
            raise ValueError("profile_ranks: it needs logging.profile=[first_step,last_step]")
        return self

    @property
    def trackers(self) -> list[str]:
        """Those that are on. Each key is also the name of its package."""
        return [key for key in ("tensorboard", "wandb", "mlflow", "swanlab") if getattr(self, key)]

    def profiled_ranks(self, world_size: int) -> Sequence[int]:
        return range(world_size) if self.profile_ranks == "all" else self.profile_ranks or (0,)
