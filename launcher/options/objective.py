"""An objective's declaration: the rows that it reads, its frozen model, and its loss.

The rules, the data, `preview`, the stored values and `eval` all go by it. It needs no torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from launcher.options.base import PathText
from launcher.options.dataset import PAIR_COLUMNS
from launcher.options.traits import PATH_OR_TEXT

if TYPE_CHECKING:
    from torch import Tensor

# The type of a key that names a frozen model: a run, a checkpoint, a folder or a hub id.
ModelPath = Annotated[PathText | None, PATH_OR_TEXT]
RowKind = Literal["text", "conversations", "pairs"]
# The names of the samples in one row of each kind. A lone sample needs none.
SIDES: dict[RowKind, tuple[str, ...]] = {
    "text": ("",),
    "conversations": ("",),
    "pairs": PAIR_COLUMNS,
}


@dataclass(frozen=True)
class FrozenModel:
    """A model that scores the run's rows once, before the first step. Its values are stored."""

    # The config key that names it, and that key's value. With no path it is the first weights.
    key: str = ""
    path: str | None = None

    def __post_init__(self) -> None:
        if self.path is not None and not self.key:
            raise ValueError("a FrozenModel needs the key that gave its path")


@dataclass(frozen=True)
class Teacher(FrozenModel):
    """A frozen model of any shape. Its distribution over each trained token is stored."""


@dataclass(frozen=True)
class Answers:
    """The rows of a micro-batch, as fp32 tensors of [rows], or of [rows, 2] for pairs."""

    # The sum over the trained tokens. Only this has a gradient.
    log_probability: "Tensor"
    # The same under the frozen model, if there is one.
    frozen_log_probability: "Tensor | None"
    # How many tokens are trained.
    length: "Tensor"
    columns: Mapping[str, "Tensor"]


@dataclass(frozen=True)
class Objective:
    """A loss on whole answers. A step's loss, and each metric, is the mean over its rows."""

    # Gives each row's loss, and each row's value of some metrics, by name.
    loss: Callable[[Answers], tuple["Tensor", Mapping[str, "Tensor"]]]
    reads: Literal["conversations", "pairs"] = "conversations"
    # Fields that every row must have. Each holds a number, or true or false.
    columns: tuple[str, ...] = ()
    frozen: FrozenModel | None = None
    # For pretrained weights, optimizer.lr=auto is this share of SFT's rate.
    rate_share: float = 1.0
    # For the lines that a run starts with.
    summary: str = ""

    def __post_init__(self) -> None:
        if self.reads not in ("conversations", "pairs"):
            raise ValueError(f"an Objective reads conversations or pairs, not {self.reads!r}")
        if isinstance(self.columns, str) or (self.columns and self.reads == "pairs"):
            raise ValueError("an Objective's columns are a tuple of names, and pairs have none")


@dataclass(frozen=True)
class TokenObjective:
    """A loss on each trained token, of text or of conversations, packed or not."""

    frozen: FrozenModel | None = None
    # As in `Objective`.
    columns: tuple[str, ...] = ()
    rate_share: float = 1.0
    summary: str = ""
