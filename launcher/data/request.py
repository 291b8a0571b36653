"""What the data side needs to know of a run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions
from launcher.options.model import TokenizerOptions
from launcher.options.objective import SIDES, RowKind
from launcher.options.train import TrainOptions

if TYPE_CHECKING:
    from launcher.schema import Config


@dataclass(frozen=True)
class DataRequest:
    dataset: DatasetOptions
    finetune: FinetuneOptions
    tokenizer: TokenizerOptions
    train: TrainOptions
    vocab_size: int
    max_positions: int | None
    data_rank: int = 0
    data_ranks: int = 1
    # What the parallel layout needs each width to divide by.
    width_multiple: int = 1
    # False under `eval`.
    trains: bool = True

    @classmethod
    def from_config(cls, config: "Config", **details: Any) -> Self:
        """`details` are the fields that have a default."""
        if config.model.vocab_size is None:
            raise UserError(f"tokenizer.path: {config.tokenizer.path} could not be read.")
        return cls(
            dataset=config.dataset,
            finetune=config.finetune,
            tokenizer=config.tokenizer,
            train=config.train,
            vocab_size=config.model.vocab_size,
            max_positions=config.model.max_positions,
            **details,
        )

    @property
    def conversations(self) -> bool:
        return self.finetune.is_instruction_dataset

    @property
    def kind(self) -> RowKind:
        return self.finetune.row_kind

    @property
    def sides(self) -> tuple[str, ...]:
        """The names of a row's samples."""
        return SIDES[self.kind]

    def override_for(self, kind: RowKind) -> str:
        """What turns this run into one on another kind of rows. Adapters stay where they can."""
        adapters = self.finetune.trains_adapters
        if kind == "pairs":
            return "finetune=dpo_lora" if adapters else "finetune=dpo"
        reads_either = self.finetune.name not in ("none", "sft") and not self.finetune.scores_rows
        if reads_either or (self.finetune.name == "none" and kind == "text"):
            return f"finetune.is_instruction_dataset={str(kind != 'text').lower()}"
        return f"finetune={'none' if kind == 'text' else 'lora' if adapters else 'sft'}"

    @property
    def seq_length(self) -> int:
        return self.dataset.seq_length
