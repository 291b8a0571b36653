"""A config between validating its sections and freezing it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions
from launcher.options.first_weights import weights_source
from launcher.options.model import ModelOptions, TokenizerOptions
from launcher.options.optimizer import OptimizerOptions
from launcher.options.run import CheckpointOptions, LoggingOptions, ParallelOptions, TrainOptions
from launcher.options.schedule import ScheduleOptions


class UndecidedError(Exception):
    """A rule needs a value that an earlier, already reported problem left open."""


class Draft:
    optimizer: OptimizerOptions
    schedule: ScheduleOptions
    dataset: DatasetOptions
    finetune: FinetuneOptions
    model: ModelOptions
    tokenizer: TokenizerOptions
    train: TrainOptions
    parallel: ParallelOptions
    checkpoint: CheckpointOptions
    logging: LoggingOptions
    megatron: dict[str, Any]

    def __init__(self, valid_sections: dict[str, Any], problems: list[str]) -> None:
        vars(self).update(valid_sections)
        self.problems = problems
        self.warnings: list[str] = []

    def __getattr__(self, section: str) -> Any:
        raise UndecidedError(section)

    def apply(self, rules: Iterable[Callable[["Draft"], None]]) -> None:
        """Run each rule whose inputs are valid, so that all problems are reported together."""
        for rule in rules:
            with suppress(UndecidedError):
                rule(self)

    def get(self, key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(self, section), name)

    def known(self, key: str) -> Any:
        """The value of a key that an earlier rule fills."""
        if (value := self.get(key)) is None:
            raise UndecidedError(key)
        return value

    def set(self, key: str, value: Any) -> None:
        section, name = key.split(".")
        setattr(self, section, getattr(self, section).model_copy(update={name: value}))

    def fill(self, key: str, default: Any) -> None:
        if self.get(key) is None:
            self.set(key, default)

    def imply(self, key: str, cause: str) -> None:
        """Turn a switch on, unless the user turned it off, which is a conflict."""
        if self.get(key) is False:
            self.refuse(key, f"{cause} needs it on. Set it to true or null")
        self.set(key, True)

    def refuse(self, key: str, message: str) -> None:
        self.problems.append(f"{key}: {message}.")

    def require_multiple(self, key: str, unit: int, reason: str) -> bool:
        value = self.known(key)
        if value % unit:
            below = value // unit * unit
            nearest = " or ".join(str(near) for near in (below, below + unit) if near)
            self.refuse(key, f"{value} is not a multiple of {unit} ({reason}). Use {nearest}")
        return value % unit == 0

    @property
    def is_pretrained(self) -> bool:
        return weights_source(self.model, self.checkpoint).is_pretrained

    @property
    def is_tiny(self) -> bool:
        return self.model.name == "tiny" and self.model.path is None
