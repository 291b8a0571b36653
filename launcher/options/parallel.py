"""The `parallel` section: ranks and their layout."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.options.base import (
    AnyCase,
    Count,
    Index,
    Items,
    Positive,
    Section,
)
from launcher.options.traits import (
    ADDRESS,
    INCIDENTAL,
    PER_NODE,
    REFILLABLE,
    SPLITS_MODEL,
    UNSET,
    Filled,
)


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
