"""The config being written, and the account of what became of each flag."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.migrate.shell.state import Unknowns

Fate = Literal["carried", "unneeded", "harmless", "assumed", "unsupported"]
_MINDSPEED_FLAGS = (
    *("use-fused-rmsnorm", "use-fused-swiglu", "use-fused-rotary", "stage", "handler-name"),
    *("rope-scaling-type", "first-k-dense-replace", "noop-layers", "profile-level"),
)


@dataclass(frozen=True)
class Missing:
    """A value that the user has to supply: Hydra's `???`."""

    why: str


@dataclass(frozen=True)
class Interpolation:
    """Text that is meant for OmegaConf to resolve, unlike all other text."""

    text: str


@dataclass
class FlagOutcome:
    """What became of a flag, or of another part of the script."""

    written: str
    fate: Fate
    detail: str


@dataclass
class Migration:
    unknowns: Unknowns
    flags: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, FlagOutcome] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The flags that set each key, so that dropping a key can account for them.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # For an open key, a value with which the rest of the config can be checked.
    stand_ins: dict[str, Any] = field(default_factory=dict)
    # Whether the script sources a file that was not read, which may have set any variable.
    has_unread_source: bool = False

    @property
    def is_mindspeed(self) -> bool:
        """Whether it has a flag that only MindSpeed-LLM takes, for where the two differ."""
        return self.flag("tokenizer-type") == "PretrainedFromHF" or any(
            name.startswith(_MINDSPEED_FLAGS) for name in self.outcomes
        )

    def flag(self, *names: str, default: Any = None) -> Any:
        """The value of the first of these flags that the script gives."""
        return next((self.flags[name] for name in names if name in self.flags), default)

    def set(self, key: str, value: Any, *flags: str, comment: str = "") -> None:
        self.values[key], self.comments[key] = value, comment
        given = [name for name in flags if name in self.flags]
        self.origins[key] = [*self.origins.get(key, []), *given]
        self.account("carried", key, *given)

    def carry(self, key: str, flag: str) -> None:
        """Gives the key the flag's value, if the script has that flag."""
        if flag in self.flags:
            self.set(key, self.flags[flag], flag)

    def pick(self, group: str, choice: str, *flags: str) -> None:
        self.groups[group] = choice
        self.account("carried", f"{group}={choice}", *flags)

    def drop(self, reason: str, *prefixes: str) -> None:
        """Removes keys that had no effect in the script either."""
        for key in [key for key in self.values if f"{key}.".startswith(prefixes)]:
            del self.values[key]
            self.account("unneeded", reason, *self.origins.pop(key, []))

    def account(self, fate: Fate, detail: str, *flags: str) -> None:
        for name in flags:
            if name in self.outcomes:
                self.outcomes[name].fate, self.outcomes[name].detail = fate, detail

    def report(self, fate: Fate, written: str, detail: str) -> None:
        """Accounts for something that is not a flag."""
        self.outcomes[f" {written}"] = FlagOutcome(written, fate, detail)

    def with_fate(self, *fates: Fate) -> list[FlagOutcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.fate in fates]


def escape(text: str) -> str:
    """Keeps OmegaConf from reading `${...}` in a script's text as an interpolation."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def first_missing(*values: Any) -> Any:
    """For `first_missing(a, b) or a + b`: what is computed from an open value is open."""
    return next((value for value in values if isinstance(value, Missing)), None)


def computed(function: Callable[..., Any], *values: Any) -> Any:
    return first_missing(*values) or function(*values)
