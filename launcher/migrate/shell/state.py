"""What the reader knows at one point of a script, and the limits on its work."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from launcher.errors import UserError

MOST_CHARACTERS = 1_000_000
MOST_STEPS = 300_000
MOST_DEPTH = 80
NAME = r"[A-Za-z_][A-Za-z0-9_]*"

# An unknown is one character of a private-use plane, so it travels through quoting,
# concatenation and `eval` like any other text.
_FIRST_MARK = 0xF0000
MARK = re.compile("[\U000f0000-\U000fffff]")


def is_known(text: str) -> bool:
    return MARK.search(text) is None


@dataclass(frozen=True)
class Unknown:
    """Text that only running the script would give."""

    kind: Literal["variable", "argument", "computed"]
    source: str


class Unknowns:
    """The meaning of each mark."""

    def __init__(self) -> None:
        self._marks: dict[Unknown, str] = {}
        self._meanings: dict[str, Unknown] = {}

    def mark(self, kind: Literal["variable", "argument", "computed"], source: str) -> str:
        source = " ".join(self.show(source[:400]).split())
        unknown = Unknown(kind, source if len(source) <= 200 else source[:197] + "...")
        if unknown not in self._marks:
            mark = chr(_FIRST_MARK + min(len(self._marks), 0xFFFF))
            self._marks[unknown] = mark
            self._meanings[mark] = unknown
        return self._marks[unknown]

    def within(self, text: str) -> list[Unknown]:
        return [self._meanings[mark] for mark in MARK.findall(text)]

    def whole(self, text: str) -> Unknown | None:
        return self._meanings.get(text)

    def show(self, text: str) -> str:
        return MARK.sub(lambda match: self._meanings[match[0]].source, text)


@dataclass(frozen=True)
class Array:
    """Never changed in place, so that copies of a state can share it."""

    items: dict[str, str]
    associative: bool = False


Value = str | Array


def as_array(value: Value | None) -> Array:
    return value if isinstance(value, Array) else Array({} if value is None else {"0": value})


@dataclass
class State:
    variables: dict[str, Value] = field(default_factory=dict)
    exported: dict[str, None] = field(default_factory=dict)
    arguments: tuple[str, ...] | None = None  # None: the script's own, which were not given
    shifted: int = 0
    exports_all: bool = False  # set -a

    def copy(self) -> "State":
        return replace(self, variables=dict(self.variables), exported=dict(self.exported))


@dataclass(frozen=True)
class Command:
    """A program that the script would start."""

    words: tuple[str, ...]
    environment: dict[str, str]
    place: str


class Context:
    """What all parts of the reader share."""

    def __init__(self, name: str) -> None:
        self.state = State()
        self.unknowns = Unknowns()
        self.notes: dict[str, None] = {}
        self.file_name = name
        self.line = 1
        self.status: bool | None = True
        # Set when a result rests on an argument or outside variable being absent.
        self.assumed = False
        self.unread_sources: list[str] = []
        # Variables that were taken as unset, although one of those files may set them.
        self.assumed_unset: dict[str, None] = {}
        self._steps = 0.0
        self._depth = 0

    @property
    def place(self) -> str:
        return f"{self.file_name}:{self.line}"

    def error(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")

    def note(self, message: str) -> None:
        self.notes[f"{self.place}: {message}"] = None

    def take_as_unset(self, name: str) -> None:
        if self.unread_sources and re.fullmatch(NAME, name) and name not in self.state.variables:
            self.assumed_unset[name] = None

    def computed(self, source: str) -> str:
        return self.unknowns.mark("computed", source)

    def spend(self, steps: float = 1) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise self.error("the script takes too many steps to follow. Is this loop endless?")

    def check_size(self, characters: int) -> None:
        if characters > MOST_CHARACTERS:
            raise self.error(f"a value grows beyond {MOST_CHARACTERS:,} characters")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.spend()
        if self._depth >= MOST_DEPTH:
            raise self.error("the script nests or recurses too deeply to follow")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def store(self, name: str, value: Value) -> None:
        if isinstance(value, Array):
            size = sum(len(item) + 8 for item in value.items.values())
        else:
            size = len(value)
        self.check_size(size)
        self.spend(size / 200)
        self.state.variables[name] = value
        if self.state.exports_all:
            self.state.exported[name] = None

    def merge(self, first: State, second: State, condition: str) -> State:
        """The state after a branch that cannot be decided: what differs becomes unknown."""
        merged = first.copy()
        merged.exported |= second.exported
        merged.exports_all |= second.exports_all
        self.spend(len(first.variables) / 10)
        for name in first.variables | second.variables:
            one, other = first.variables.get(name), second.variables.get(name)
            if one != other:
                merged.variables[name] = self._either(one, other, condition)
        if (first.arguments, first.shifted) != (second.arguments, second.shifted):
            merged.arguments = (self.computed(f"$@ (depends on {condition})"),)
        return merged

    def _either(self, one: Value | None, other: Value | None, condition: str) -> Value:
        is_array = isinstance(one, Array) or isinstance(other, Array)
        first, second = (
            list(as_array(value).items.values()) if is_array else str(value or "").split()
            for value in (one, other)
        )
        self.spend((len(first) + len(second)) / 20)
        shared = 0
        while shared < min(len(first), len(second)) and first[shared] == second[shared]:
            shared += 1
        choices = " or ".join(" ".join(words[shared:]) or "nothing" for words in (first, second))
        words = [*first[:shared], self.computed(f"{choices} (depends on {condition})")]
        if is_array:
            return Array({str(index): word for index, word in enumerate(words)})
        return " ".join(words)
