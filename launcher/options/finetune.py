"""Training on conversations or preference pairs, with all weights or with LoRA adapters."""

from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Items,
    OffMeansNone,
    Positive,
    Section,
)
from launcher.options.choices import Choices
from launcher.options.distillation import DistillOptions
from launcher.options.keys import own_keys
from launcher.options.objective import (
    SIDES,
    FrozenModel,
    ModelPath,
    Objective,
    RowKind,
    Teacher,
    TokenObjective,
)
from launcher.options.preference import PreferenceOptions
from launcher.options.traits import (
    CHANGES_TOKENS,
    CONVERSATIONS_ONLY,
    FREE_ON_RESUME,
    KEEPS_TOKENS,
    REFILLABLE,
    UNSET,
    Filled,
)

LoraTarget = Literal["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
HUGGING_FACE_TARGETS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
FusedPart = Literal["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
WholeTensors = Literal["embedding", "output_layer", "norms", "router"]
# What a batch, or MindSpeed-LLM's files, hold already.
BATCH_KEYS = (
    "input_ids",
    "labels",
    "position_ids",
    "lengths",
    "segment_ids",
    "document_ids",
    "attention_mask",
)


def _usable_keys(keys: tuple[str, ...]) -> tuple[str, ...]:
    for key in keys:
        if key in BATCH_KEYS:
            raise ValueError(
                f"the name {key} is reserved for the batch's own tensor. Rename that column in "
                "your files"
            )
        if not key.strip() or "/" in key or "\0" in key or keys.count(key) > 1:
            raise ValueError(f"{key!r}: a name must not be empty, repeated, or hold a slash")
    return keys


def _name_our_target(target: Any) -> Any:
    for ours, theirs in HUGGING_FACE_TARGETS.items():
        if target in theirs:
            raise ValueError(f"Megatron has {' + '.join(theirs)} as one layer. Use {ours}")
    if target == "all-linear":
        raise ValueError("all linear layers are the default. Leave the key out")
    return target


class LoraOptions(Section):
    """Low-rank adapters on the linear layers."""

    rank: Count = Field(8, description="Inner width of each adapter.")
    alpha: Positive = Field(16.0, description="An adapter's output is scaled by alpha / rank.")
    dropout: BelowOne = Field(0.0, description="Dropout on an adapter's input.")
    targets: Items[Annotated[LoraTarget, BeforeValidator(_name_our_target)]] = Field(
        ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"),
        min_length=1,
        description="The layers that get an adapter.",
    )
    also_train: Items[WholeTensors] | None = Field(
        None, description="Whole tensors that are trained beside the adapters."
    )
    separate_parts: bool = Field(
        False, description="q, k and v, and gate and up, each get an A of their own, as in PEFT."
    )
    skipped_parts: Items[FusedPart] | None = Field(
        None, description="Under `separate_parts`, those that get no adapter, such as k_proj."
    )
    adapter: ModelPath = Field(
        None,
        description="A PEFT adapter's folder or hub id, to train further. It sets the other keys.",
    )
    base_precision: Annotated[Literal["nf4"] | None, AnyCase] = Field(
        None, description="nf4: the frozen linear layers take 4 bits (QLoRA). Needs the nf4 extra."
    )


class FinetuneOptions(Section):
    """Training on conversations or preference pairs, with all weights or with LoRA adapters."""

    name: Annotated[
        Literal["none", "sft", "lora", "dpo", "dpo_lora", "distill", "distill_lora"],
        OffMeansNone,
        KEEPS_TOKENS,
    ] = Field(
        "none",
        description="Pretraining, supervised fine-tuning, preference training or distillation. "
        "lora, dpo_lora and distill_lora train adapters.",
    )
    is_instruction_dataset: Annotated[Filled[bool], CHANGES_TOKENS] = Field(
        UNSET, description="Read conversations and train on answers. null: on when fine-tuning."
    )
    variable_seq_lengths: Annotated[Filled[bool], FREE_ON_RESUME, REFILLABLE] = Field(
        UNSET,
        description="Let micro-batches differ in length, for which pipeline stages must "
        "exchange shapes. null: on when lengths can vary.",
    )
    no_cut_token: Annotated[bool, CONVERSATIONS_ONLY, CHANGES_TOKENS] = Field(
        False, description="Never cut a sample."
    )
    cut_max_seqlen: Annotated[bool, CONVERSATIONS_ONLY, CHANGES_TOKENS] = Field(
        False, description="Cut a long sample by keeping its start."
    )
    full_shuffle_instruction_dataset: Annotated[bool, CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        False,
        description="Shuffle the samples of all epochs together, and not each epoch on its own.",
    )
    dataset_additional_keys: Annotated[
        Items[str], AfterValidator(_usable_keys), CONVERSATIONS_ONLY, CHANGES_TOKENS
    ] = Field((), description="Further columns of the data to put in the batch, for `train.loss`.")
    additional_key_types: Annotated[
        dict[str, Annotated[Literal["number", "text"], AnyCase]], CHANGES_TOKENS
    ] = Field(
        default_factory=dict,
        description="Whether an additional key is a `number` or `text`, if its values leave "
        "that unclear.",
    )
    no_pad_to_seq_lengths: Annotated[Filled[bool], CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        UNSET,
        description="Pad a micro-batch to its longest row only. "
        "null: on for pairs and a plugin's objective, and when a pretrained model "
        "trains on unpacked conversations.",
    )
    lora: Annotated[LoraOptions | None, KEEPS_TOKENS] = Field(
        None, description="Only under finetune=lora, dpo_lora and distill_lora."
    )
    preference: Annotated[PreferenceOptions | None, KEEPS_TOKENS] = Field(
        None, description="Only under finetune=dpo and finetune=dpo_lora."
    )
    distill: Annotated[DistillOptions | None, KEEPS_TOKENS] = Field(
        None, description="Only under finetune=distill and finetune=distill_lora."
    )

    @property
    def objective(self) -> Objective | TokenObjective | None:
        """None: the cross-entropy of each trained token. A plugin's subclass declares its own."""
        if self.name in ("dpo", "dpo_lora"):
            return (self.preference or PreferenceOptions()).objective
        if self.name in ("distill", "distill_lora"):
            return (self.distill or DistillOptions()).objective
        return None

    @property
    def scores_rows(self) -> bool:
        """Whether the loss is one of whole rows, which says nothing of perplexity."""
        return isinstance(self.objective, Objective)

    @property
    def row_kind(self) -> RowKind:
        if isinstance(objective := self.objective, Objective):
            return objective.reads
        return "conversations" if self.is_instruction_dataset else "text"

    @property
    def samples_in_row(self) -> int:
        """Of up to `dataset.seq_length` tokens each. A batch counts a pair as one row."""
        return len(SIDES[self.row_kind])

    @property
    def row_noun(self) -> str:
        return "pair" if self.row_kind == "pairs" else "row"

    @property
    def frozen(self) -> FrozenModel | None:
        return None if (objective := self.objective) is None else objective.frozen

    @property
    def teacher(self) -> Teacher | None:
        return frozen if isinstance(frozen := self.frozen, Teacher) else None

    @property
    def trains_adapters(self) -> bool:
        return self.name == "lora" or self.name.endswith("_lora")

    @property
    def name_with_adapters(self) -> str:
        return f"{self.name.removesuffix('_lora')}_lora" if self.objective else "lora"

    @model_validator(mode="after")
    def _check_key_types(self) -> Self:
        for key in self.additional_key_types:
            if key not in self.dataset_additional_keys:
                raise ValueError(f"additional_key_types: {key} is not in dataset_additional_keys")
        return self


_OBJECTIVES: Choices[FinetuneOptions] = Choices("finetune", default="none")
Registered = TypeVar("Registered", bound=type[FinetuneOptions])


def register_objective(options_class: Registered) -> Registered:
    """Class decorator: offer `finetune=NAME` and `finetune=NAME_lora`, with the class's keys."""
    field, title = own_keys(options_class)["name"].field, options_class.__name__
    names = get_args(field.annotation)
    if names != (field.default, f"{field.default}_lora"):
        raise TypeError(f'{title} needs a field name: Literal["x", "x_lora"] = "x"')
    declared = options_class.objective
    if not isinstance(declared, property) or declared is FinetuneOptions.objective:
        raise TypeError(f"{title} needs a @property objective, which returns an Objective")
    if field.default in get_args(FinetuneOptions.model_fields["name"].annotation):
        raise ValueError(f"the finetune name {field.default!r} is built in")
    _OBJECTIVES.add(options_class)
    return options_class


def finetune_options_class(name: object) -> type[FinetuneOptions]:
    """The built-in class takes every name that no plugin has, and refuses those it lacks too."""
    return _OBJECTIVES.classes.get(str(name).removesuffix("_lora"), FinetuneOptions)
