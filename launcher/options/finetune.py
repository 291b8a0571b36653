"""Training on conversations or preference pairs, with all weights or with LoRA adapters."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from launcher.options.base import (
    AnyCase,
    BelowOne,
    Count,
    Items,
    NonNegative,
    OffMeansNone,
    PathText,
    Positive,
    Section,
)
from launcher.options.traits import (
    CHANGES_TOKENS,
    CONVERSATIONS_ONLY,
    FREE_ON_RESUME,
    KEEPS_TOKENS,
    PATH_OR_TEXT,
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
            raise ValueError(f"the batch has a {key} of its own. Rename that column in your files")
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


def _below_half(share: float) -> float:
    if share >= 0.5:
        raise ValueError("it must be below 0.5, or the chosen answers are not preferred")
    return share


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


class PreferenceOptions(Section):
    """The loss on a pair of a chosen and a rejected answer."""

    loss: Annotated[Literal["sigmoid", "hinge", "ipo", "simpo"], AnyCase] = Field(
        "sigmoid", description="sigmoid is DPO's own. simpo needs no reference."
    )
    beta: Positive = Field(0.1, description="Higher keeps the model nearer to its reference.")
    label_smoothing: Annotated[NonNegative, AfterValidator(_below_half)] = Field(
        0.0, description="Under sigmoid, the share of pairs that are taken to be the wrong way."
    )
    sft_weight: NonNegative = Field(
        0.0, description="Adds this times the chosen answer's mean cross-entropy."
    )
    gamma: NonNegative = Field(0.5, description="Under simpo, the margin to aim for.")
    reference: Annotated[PathText | None, PATH_OR_TEXT] = Field(
        None,
        description="A run, a checkpoint, a Hugging Face folder or a hub id. "
        "null: the run's first weights.",
    )

    @property
    def needs_reference(self) -> bool:
        return self.loss != "simpo"


class FinetuneOptions(Section):
    """Training on conversations or preference pairs, with all weights or with LoRA adapters."""

    name: Annotated[
        Literal["none", "sft", "lora", "dpo", "dpo_lora"], OffMeansNone, KEEPS_TOKENS
    ] = Field(
        "none",
        description="Pretraining, supervised fine-tuning or preference training. "
        "lora and dpo_lora train adapters.",
    )
    is_instruction_dataset: Annotated[Filled[bool], CHANGES_TOKENS] = Field(
        UNSET, description="Read conversations and train on answers. null: on when fine-tuning."
    )
    variable_seq_lengths: Annotated[Filled[bool], FREE_ON_RESUME, REFILLABLE] = Field(
        UNSET, description="Pipeline stages exchange shapes. null: on when lengths can vary."
    )
    no_cut_token: Annotated[bool, CONVERSATIONS_ONLY, CHANGES_TOKENS] = Field(
        False, description="Never cut a sample."
    )
    cut_max_seqlen: Annotated[bool, CONVERSATIONS_ONLY, CHANGES_TOKENS] = Field(
        False, description="Cut a long sample by keeping its start."
    )
    full_shuffle_instruction_dataset: Annotated[bool, CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        False, description="One permutation over all epochs, not one for each."
    )
    dataset_additional_keys: Annotated[
        Items[str], AfterValidator(_usable_keys), CONVERSATIONS_ONLY, CHANGES_TOKENS
    ] = Field((), description="Columns that reach `train.loss` in the batch.")
    additional_key_types: Annotated[
        dict[str, Annotated[Literal["number", "text"], AnyCase]], CHANGES_TOKENS
    ] = Field(
        default_factory=dict, description="For an additional key whose values leave it unclear."
    )
    no_pad_to_seq_lengths: Annotated[Filled[bool], CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        UNSET,
        description="Pad a micro-batch to its longest row only. "
        "null: on for pairs, and when a pretrained model trains on unpacked conversations.",
    )
    lora: Annotated[LoraOptions | None, KEEPS_TOKENS] = Field(
        None, description="Only under finetune=lora and finetune=dpo_lora."
    )
    preference: Annotated[PreferenceOptions | None, KEEPS_TOKENS] = Field(
        None, description="Only under finetune=dpo and finetune=dpo_lora."
    )

    @property
    def trains_on_pairs(self) -> bool:
        return self.name in ("dpo", "dpo_lora")

    @property
    def trains_adapters(self) -> bool:
        return self.name in ("lora", "dpo_lora")

    @property
    def name_for_single_answers(self) -> str:
        return "lora" if self.trains_adapters else "sft"

    @property
    def name_for_pairs(self) -> str:
        return "dpo_lora" if self.trains_adapters else "dpo"

    @property
    def samples_in_row(self) -> int:
        """Of up to `dataset.seq_length` tokens each. A batch counts a pair as one row."""
        return 2 if self.trains_on_pairs else 1

    @model_validator(mode="after")
    def _check_key_types(self) -> Self:
        for key in self.additional_key_types:
            if key not in self.dataset_additional_keys:
                raise ValueError(f"additional_key_types: {key} is not in dataset_additional_keys")
        return self
