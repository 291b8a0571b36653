"""A config between validating its sections and freezing it."""

import re
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from launcher.errors import did_you_mean
from launcher.options.checkpoint import CheckpointOptions
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions
from launcher.options.first_weights import weights_source
from launcher.options.keys import Key, dotted_keys, own_keys
from launcher.options.logging import LoggingOptions
from launcher.options.model import ModelOptions, TokenizerOptions
from launcher.options.optimizer import OptimizerOptions
from launcher.options.parallel import ParallelOptions
from launcher.options.schedule import ScheduleOptions
from launcher.options.sweep import SweepOptions
from launcher.options.train import TrainOptions


class UndecidedError(Exception):
    """A rule needs a section or key that an earlier, already reported problem left open."""


class RuleError(RuntimeError):
    """A fault in the launcher's rules, and not in the user's config."""


class Draft:
    """What a rule reads and changes. A misspelt section or key is an error, never a skipped rule.

    Read keys as attributes, which mypy checks. But here a `Filled` key may still be null, whatever
    its type says: take it from `known`, or ask `is_open`.
    """

    run_dir: str | None
    env: dict[str, str]
    plugins: tuple[str, ...]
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
    vars: dict[str, Any]
    sweep: SweepOptions

    def __init__(self, valid_sections: dict[str, Any], problems: list[str]) -> None:
        vars(self).update(valid_sections)
        self.problems = problems
        self.warnings: list[str] = []
        # A stored config's model is what it says, whatever its source says today.
        self.is_stored = False
        # A config that is only planned can do without the run that it starts from.
        self.is_planned = False

    if not TYPE_CHECKING:  # or mypy would accept any name

        def __getattr__(self, name: str) -> Any:
            """Only a section that failed validation is missing from the instance."""
            if name in Draft.__annotations__:
                raise UndecidedError(name)
            return object.__getattribute__(self, name)

    def apply(self, rules: Iterable[Callable[["Draft"], None]]) -> None:
        """Run each rule whose inputs are valid, so that all problems are reported together."""
        invalid_sections = Draft.__annotations__.keys() - vars(self).keys()
        problems_before_rules, has_skipped = len(self.problems), False
        for rule in rules:
            try:
                rule(self)
            except UndecidedError as error:
                # Only a rule that refused, or was itself skipped, can have left a key open.
                has_refused = len(self.problems) > problems_before_rules
                is_explained = str(error) in invalid_sections or has_refused or has_skipped
                if not (self.problems and is_explained):
                    raise RuleError(
                        f"{rule.__name__} needs {error}, which no reported problem left open"
                    ) from error
                has_skipped = True

    def keys(self) -> dict[str, Key]:
        """The keys of the valid sections, by dotted name."""
        keys: dict[str, Key] = {}
        for name in Draft.__annotations__:
            if isinstance(section := vars(self).get(name), BaseModel):
                keys.update(dotted_keys(type(section), f"{name}."))
        return keys

    def _check_spelling(self, key: str) -> None:
        name = key.partition(".")[0]
        if name not in Draft.__annotations__:
            raise RuleError(f"a rule names {key}, but there is no section {name}")
        section = vars(self).get(name)
        if isinstance(section, BaseModel) and key != name:
            keys = dotted_keys(type(section), f"{name}.")
            if key not in keys and re.sub(r"\[\d+\]", "", key) not in keys:
                raise RuleError(f"a rule names {key}, which is no key.{did_you_mean(key, keys)}")

    def get(self, key: str) -> Any:
        self._check_spelling(key)
        return attrgetter(key)(self)

    def is_open(self, key: str) -> bool:
        """Whether neither the user nor a rule has given the key a value yet."""
        self._check_spelling(key)
        parent, _, name = key.rpartition(".")
        section: BaseModel = attrgetter(parent)(self)
        return own_keys(type(section))[name].is_open(getattr(section, name))

    def is_changed(self, key: str) -> bool:
        """Whether the key differs from its field's default."""
        parent, _, name = key.rpartition(".")
        return bool(self.get(key) != type(self.get(parent)).model_fields[name].default)

    def known(self, key: str) -> Any:
        """The value of a key that an earlier rule fills."""
        if self.is_open(key):
            raise UndecidedError(key)
        return self.get(key)

    def set(self, key: str, value: Any) -> None:
        self._check_spelling(key)
        parent, _, name = key.rpartition(".")
        if parent:
            self.set(parent, attrgetter(parent)(self).model_copy(update={name: value}))
        else:
            setattr(self, name, value)

    def fill(self, key: str, default: Any) -> None:
        if self.is_open(key):
            self.set(key, default)

    def imply(self, key: str, cause: str) -> None:
        """Turn a switch on, unless the user turned it off, which is a conflict."""
        if self.get(key) is False:
            self.refuse(key, f"{cause} needs it on. Set it to true or null")
        self.set(key, True)

    def refuse(self, key: str, message: str) -> None:
        self._check_spelling(key)
        self.problems.append(f"{key}: {message}.")

    def require_multiple(self, key: str, unit: int, reason: str, item: int | None = None) -> bool:
        """`item` is the number to judge, for a key that holds several."""
        value = self.known(key) if item is None else item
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
