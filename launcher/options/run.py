"""The sections that steer a run: its length, layout, checkpoints and logging."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from launcher.options.base import (
    AnyCase,
    Count,
    FunctionReference,
    Index,
    Items,
    NamePattern,
    Number,
    OffMeansNone,
    PathText,
    Positive,
    Section,
)
from launcher.options.batch_sizes import BatchSizes
from launcher.options.stages import is_pair, rising_stages
from launcher.options.store_url import MirrorUrl
from launcher.options.traits import (
    ADDRESS,
    FREE_ON_RESUME,
    INCIDENTAL,
    ONE_START,
    PER_NODE,
    REFILLABLE,
    RUN_LENGTH,
    SPLITS_MODEL,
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


class ParallelOptions(Section):
    """The ranks, and how the model and the batch are split over them."""

    nproc: Annotated[Filled[Count], REFILLABLE] = Field(
        UNSET, description="Ranks on each node. null: the fewest that the layout needs."
    )
    nnodes: Count = Field(1, description="Nodes.")
    node_rank: Annotated[Index | None, PER_NODE] = Field(
        None, description="This node's number, from 0."
    )
    master_addr: Annotated[str | None, ADDRESS] = Field(None, description="Host of node 0.")
    master_port: Annotated[Annotated[Count, Field(le=65535)] | None, ADDRESS] = Field(
        None, description="Rendezvous port on node 0. null: a free one, or 29500 over nodes."
    )
    tensor: Annotated[Count, SPLITS_MODEL] = Field(1, description="Ranks that split each layer.")
    pipeline: Annotated[Count, SPLITS_MODEL] = Field(1, description="Pipeline stages.")
    virtual_pipeline: Count = Field(1, description="Model chunks on each stage, interleaved.")
    context: Annotated[Count, SPLITS_MODEL] = Field(1, description="Ranks that split each row.")
    context_algorithm: Annotated[Literal["all_gather", "all_to_all"], AnyCase, SPLITS_MODEL] = (
        Field(
            "all_gather",
            description="all_gather gives each context rank the whole row's keys and values. "
            "all_to_all (Ulysses) gives it the whole row for a share of the heads.",
        )
    )
    expert: Annotated[Count, SPLITS_MODEL] = Field(1, description="Ranks that split the experts.")
    sequence: Annotated[Filled[bool], SPLITS_MODEL, REFILLABLE] = Field(
        UNSET,
        description="Split norms and dropout along the row over the tensor ranks. "
        "null: on for experts under tensor parallelism.",
    )
    layers_per_stage: Annotated[Items[Count] | None, SPLITS_MODEL, REFILLABLE] = Field(
        None, description="Layers on each pipeline stage. null: equal shares."
    )
    distributed_optimizer: bool = Field(
        False, description="Shard the optimizer's state over the data-parallel ranks."
    )
    overlap_grad_reduce: bool = Field(False, description="Reduce gradients during backward.")
    overlap_param_gather: bool = Field(
        False, description="Gather updated weights during the next forward."
    )
    timeout_minutes: Annotated[Positive, INCIDENTAL] = Field(
        10.0,
        description="How long ranks wait for each other. A rank that takes longer counts as hung.",
    )
    disable_gloo_group: bool = Field(
        False,
        description="Make none of Megatron's gloo groups. Otherwise they are made for your own "
        "code: `plugins`, `model.spec` or `train.loss`.",
    )

    @property
    def world_size(self) -> int:
        return self.nproc * self.nnodes

    @property
    def data_parallel(self) -> int:
        return self.world_size // (self.tensor * self.pipeline * self.context)

    @property
    def interleaved_chunks(self) -> int | None:
        """`virtual_pipeline` as Megatron takes it."""
        return self.virtual_pipeline if self.virtual_pipeline > 1 else None

    @property
    def exchanges_heads(self) -> bool:
        """Whether the context ranks share out attention's heads."""
        return self.context > 1 and self.context_algorithm == "all_to_all"

    @property
    def width_multiple(self) -> int:
        """What a row's width must divide by."""
        context_chunks = 2 * self.context if self.context > 1 else 1
        return context_chunks * (self.tensor if self.sequence else 1)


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
        return self.keep_every is not None and step % self.keep_every == 0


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
