"""Where the data is, and how it becomes rows of tokens."""

import codecs
from bisect import bisect_right
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from launcher.errors import did_you_mean
from launcher.options.base import (
    AnyCase,
    Count,
    Index,
    Items,
    NonNegative,
    PathText,
    Positive,
    Section,
)
from launcher.options.hub_path import PIN, HubPath, is_hub_path
from launcher.options.stages import rising_stages
from launcher.options.store_url import checked_store_url, is_store_url
from launcher.options.traits import (
    CHANGES_TOKENS,
    CONVERSATIONS_ONLY,
    DATA_SOURCE,
    FILES_ONLY,
    FREE_ON_RESUME,
    INCIDENTAL,
    KEEPS_TOKENS,
    PER_NODE,
    REFILLABLE,
    UNSET,
    Filled,
    Follows,
    IfAbsent,
)

COLUMN_NAMES = (
    "text",
    "instruction",
    "input",
    "output",
    "system",
    "history",
    "conversations",
    "messages",
    "tools",
    "prompt",
    "completion",
)
PAIR_COLUMNS = ("chosen", "rejected")
PARTS = ("train", "validation", "test")
# As `dataset.parts.train`, it turns the search for splits off.
EVERY_FILE = "all"


def _known_columns(columns: dict[str, str]) -> dict[str, str]:
    known = (*COLUMN_NAMES, *PAIR_COLUMNS)
    for name in columns:
        if name not in known:
            raise ValueError(
                f"{name} is not a field that the launcher reads ({', '.join(known)}). Write "
                f"dataset.columns.FIELD=YOUR_COLUMN.{did_you_mean(name, known)}"
            )
    return columns


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding, such as cp1252 or gb18030") from None


def _thinking_mode(value: Any) -> Any:
    modes = {"true": True, "false": False, "none": None, "null": None}
    return modes.get(value.lower(), value) if isinstance(value, str) else value


def _split_weights(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _known_parts(parts: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    for part, splits in parts.items():
        if part not in PARTS:
            raise ValueError(f"{part} is not one of {', '.join(PARTS)}.{did_you_mean(part, PARTS)}")
        if EVERY_FILE in splits and parts != {"train": (EVERY_FILE,)}:
            raise ValueError(
                f"{EVERY_FILE} cannot be combined with other splits or parts. Write only "
                f"dataset.parts.train={EVERY_FILE}"
            )
    if parts.get("train") == ():
        raise ValueError("train needs at least one split, as in dataset.parts.train=train")
    if both := set(parts.get("train", ())) & {*parts.get("validation", ()), *parts.get("test", ())}:
        raise ValueError(f"{min(both)} cannot be both trained on and held out")
    return parts


def _name_from_number(value: Any) -> Any:
    # Subsets and splits are often named by a year.
    return str(value) if type(value) is int else value


def _valid_pin(pin: str) -> str:
    if not PIN.fullmatch(pin):
        raise ValueError("write it as OWNER/NAME@REVISION:COMMIT, with all 40 digits of the commit")
    return pin


def _valid_addresses(paths: Any) -> Any:
    for path in (paths,) if isinstance(paths, str) else paths or ():
        if is_hub_path(path):
            HubPath.parse(path)
    return paths


def _valid_urls(paths: Any) -> Any:
    for path in paths if isinstance(paths, list | tuple) else (paths,):
        if isinstance(path, str) and is_store_url(path):
            checked_store_url(path)
    return paths


Paths = Annotated[
    PathText | Items[PathText] | None,
    AfterValidator(_valid_addresses),
    BeforeValidator(_valid_urls),
]
Names = Annotated[
    Items[Annotated[str, BeforeValidator(_name_from_number)]], BeforeValidator(_name_from_number)
]
RowFormat = Literal["auto", "text", "alpaca", "sharegpt", "messages"]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
WeightStage = Annotated[tuple[Count, Items[NonNegative]], BeforeValidator(tuple)]
SplitWeights = Annotated[Items[NonNegative], BeforeValidator(_split_weights)]


class DatasetOptions(Section):
    """Where the data is, and how it becomes rows of tokens."""

    name: Annotated[Literal["demo", "files", "indexed"], DATA_SOURCE, CHANGES_TOKENS] = Field(
        "demo", description="Built-in text, raw files, or Megatron's .bin/.idx pairs."
    )
    path: Annotated[Paths, DATA_SOURCE, CHANGES_TOKENS] = Field(
        None,
        description="A file, folder or glob, or a list of them. Each can be local, a URL such "
        "as s3://BUCKET/data, or hf://datasets/OWNER/NAME. For indexed data, give the files' "
        "prefix.",
    )
    weights: Annotated[Items[Positive] | None, DATA_SOURCE, KEEPS_TOKENS] = Field(
        None, description="Sampling weight of each entry of `path`. null: by size."
    )
    weight_schedule: Annotated[Items[WeightStage] | None, DATA_SOURCE, KEEPS_TOKENS] = Field(
        None,
        description="Weights that change during the run, in place of `weights`: [[from_step, "
        "[weights]], ...], starting at step 1. A weight of 0 pauses a source.",
    )
    val_path: Annotated[Paths, DATA_SOURCE, CHANGES_TOKENS] = Field(
        None, description="Validation data, in place of a part of `path`."
    )
    subset: Annotated[Names | None, FILES_ONLY, CHANGES_TOKENS] = Field(
        None, description="Which of the `configs` in a folder's README to read. null: its default."
    )
    parts: Annotated[dict[str, Names], AfterValidator(_known_parts), FILES_ONLY, CHANGES_TOKENS] = (
        Field(
            default_factory=dict,
            description="Which of a folder's splits to use for train, validation and test, as in "
            "`validation: dev`. By default the splits' names decide. `train: all` trains on every "
            "file.",
        )
    )
    commits: Annotated[Items[Annotated[str, AfterValidator(_valid_pin)]], INCIDENTAL] = Field(
        (),
        description="The launcher records here the commit of each hub data set, as "
        "OWNER/NAME@REVISION:COMMIT, so that a resume reads the same data.",
    )
    format: Annotated[RowFormat, AnyCase, FILES_ONLY, CHANGES_TOKENS] = Field(
        "auto", description="The form of the rows. auto tells them apart by their keys."
    )
    columns: Annotated[
        dict[str, str], AfterValidator(_known_columns), FILES_ONLY, CHANGES_TOKENS
    ] = Field(
        default_factory=dict,
        description="Your names for the fields, as in `text: content`. A dot reaches a nested "
        "field, as in `answers.0.text`.",
    )
    encoding: Annotated[Encoding | None, FILES_ONLY, CHANGES_TOKENS] = Field(
        None,
        description="The encoding of files that are not UTF-8 and have no byte order mark, "
        "such as gb18030.",
    )
    quoted_cells: Annotated[bool | None, FILES_ONLY, CHANGES_TOKENS] = Field(
        None,
        description="Whether quotes around a table's cell are syntax, or part of its text. "
        "null: syntax, but a tab-separated row that could mean either is refused.",
    )
    document: Annotated[
        Literal["line", "paragraph", "file"], AnyCase, FILES_ONLY, CHANGES_TOKENS
    ] = Field("line", description="What makes one document in a plain-text file.")
    max_rows: Annotated[Count | None, FILES_ONLY, CHANGES_TOKENS] = Field(
        None, description="Read only the first so many rows of each entry of `path` and `val_path`."
    )
    reader_version: Annotated[Literal[1, 2], CHANGES_TOKENS, IfAbsent(1)] = Field(
        2,
        description="The version of the rules that turn files into tokens. An older run keeps "
        "its version, so that it resumes on the same tokens.",
    )
    seq_length: Annotated[Filled[Count], CHANGES_TOKENS] = Field(
        UNSET, description="Tokens in a row. null: chosen to suit the model."
    )
    split: Annotated[Filled[SplitWeights], DATA_SOURCE, KEEPS_TOKENS, REFILLABLE] = Field(
        UNSET,
        description="Weights of the training, validation and test parts. "
        "null: [98,2,0], or [100,0,0] with `val_path`.",
    )
    cache_dir: Annotated[PathText | None, PER_NODE] = Field(
        None, description="Where tokenised data is kept. null: the user's cache folder."
    )
    on_bad_row: Annotated[Literal["error", "skip"], AnyCase, FILES_ONLY, CHANGES_TOKENS] = Field(
        "error", description="Stop at a row that cannot be read, or skip and count it."
    )
    workers: Annotated[Index, INCIDENTAL] = Field(
        0, description="Processes that load batches for each rank. 0: the rank loads them itself."
    )
    no_shuffle: Annotated[bool, KEEPS_TOKENS] = Field(
        False, description="Read the data in file order, in every epoch."
    )
    shuffle_table_rows: Annotated[
        Count | None, CONVERSATIONS_ONLY, KEEPS_TOKENS, IfAbsent(None)
    ] = Field(
        1 << 22,
        description="Under `finetune.full_shuffle_instruction_dataset`, the most rows whose "
        "order is kept in memory. A larger shuffle is computed row by row, which gives "
        "another order. null: no limit.",
    )
    pack: Annotated[
        Filled[bool], CONVERSATIONS_ONLY, KEEPS_TOKENS, Follows("dataset.neat_pack")
    ] = Field(UNSET, description="Fill rows with whole samples. null: on under `neat_pack`.")
    neat_pack: Annotated[bool, CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        False, description="Pack, and keep the samples of a row from attending to each other."
    )
    padded_samples: Annotated[bool, CONVERSATIONS_ONLY, KEEPS_TOKENS] = Field(
        False, description="Fill each epoch to a multiple of the global batch with repeats."
    )
    enable_thinking: Annotated[
        bool | None, BeforeValidator(_thinking_mode), CONVERSATIONS_ONLY, CHANGES_TOKENS
    ] = Field(
        None,
        description="true trains the thinking block, even an empty one. false removes "
        "thoughts. none trains the thoughts that the data has.",
    )
    use_chat_template: Annotated[bool | None, CONVERSATIONS_ONLY, FILES_ONLY, CHANGES_TOKENS] = (
        Field(
            None,
            description="false joins prompts and answers as plain text. null: use the template, "
            "unless a prompt already has its markers.",
        )
    )
    tools_as_text: Annotated[bool, CONVERSATIONS_ONLY, FILES_ONLY, CHANGES_TOKENS] = Field(
        False, description="Write tools and their calls into the turns' text, for any template."
    )
    pad_to_multiple_of: Annotated[Count | None, KEEPS_TOKENS] = Field(
        None, description="Rows of variable length are padded to a multiple of this. null: 8."
    )
    reset_attention_mask: Annotated[Filled[bool], KEEPS_TOKENS, Follows("dataset.neat_pack")] = (
        Field(
            UNSET,
            description="Documents in a row cannot see each other. null: on under `neat_pack`.",
        )
    )
    reset_position_ids: Annotated[Filled[bool], KEEPS_TOKENS, Follows("dataset.neat_pack")] = Field(
        UNSET, description="Positions restart with each document. null: on under `neat_pack`."
    )
    eod_mask_loss: Annotated[bool, KEEPS_TOKENS, IfAbsent(False)] = Field(
        False, description="In text, do not train the token that follows a document's end."
    )
    return_document_ids: Annotated[bool, FREE_ON_RESUME] = Field(
        False, description="Record which documents each step trained on."
    )
    no_shared_storage: Annotated[bool, FREE_ON_RESUME] = Field(
        False,
        description="Each node builds its own data cache. Set it if the nodes do not share "
        "`cache_dir`.",
    )

    @property
    def is_read_as_now(self) -> bool:
        """False in a run that was stored under the earlier rules, and must keep its tokens."""
        return self.reader_version > 1

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path or ()

    @property
    def val_paths(self) -> tuple[str, ...]:
        return (self.val_path,) if isinstance(self.val_path, str) else self.val_path or ()

    def weights_at(self, step: int) -> tuple[float, ...] | None:
        if (stages := self.weight_schedule) is None:
            return self.weights
        return stages[bisect_right(stages, step, key=lambda stage: stage[0]) - 1][1]

    @field_validator("weight_schedule", mode="wrap")
    @classmethod
    def _stages_have_weights(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        stages = rising_stages(given, validate, "[weights]")
        for step, weights in stages or ():
            if not any(weights):
                raise ValueError(f"from step {step} no source has a weight above 0")
        return stages

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.split is not None and (len(self.split) != 3 or self.split[0] == 0):
            raise ValueError("split: give three weights, the first above 0, such as [98,2,0]")
        return self
