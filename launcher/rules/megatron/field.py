"""What the allow-list says of a field: its values, its conditions, and what it changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from launcher.options.model import ModelOptions
from launcher.rules.draft import Draft


class Changes(Enum):
    """How far a field changes the function that the weights compute. Values are the manual's."""

    NOTHING = "no"
    ROUNDING = "its rounding"
    TRAINING = "in training"
    EVALUATION = "in evaluation too"


class Values(NamedTuple):
    """The values that a field takes, beside its default."""

    text: str
    accepts: Callable[[Any], bool]


class Otherwise(Enum):
    """What becomes of a field whose condition does not hold."""

    # It has no effect, and a warning says so.
    WARNED = "warned"
    # It has no effect, and is refused.
    REFUSED = "refused"
    # The run would fail or go wrong, so even Megatron's default is refused.
    FAILS = "fails"


class Need(NamedTuple):
    """A condition for a field to have its effect."""

    # Completes "it needs ...".
    text: str
    # Given the config and the field's value.
    holds: Callable[[Draft, Any], object]
    otherwise: Otherwise = Otherwise.FAILS
    # In place of "it needs ...", where that would not be plain.
    reason: str | None = None


@dataclass(frozen=True)
class MegatronField:
    """One field of TransformerConfig that works with the built-in layers."""

    name: str
    meaning: str
    values: Values
    # What it is when the config leaves it out. That is not always Megatron's default.
    default: Any = None
    # Unless it is known to change less, the field comes along with weights and bars an export.
    changes: Changes = Changes.EVALUATION
    # In order: one may rely on those before it that refuse.
    needs: tuple[Need, ...] = ()
    # The field without which this one does nothing.
    refines: str | None = None
    # Whether another value than the default also turns it off.
    is_off: Callable[[Any], bool] = lambda value: False
    # The case in which it changes evaluation, although `changes` says less.
    changes_evaluation_if: Callable[[ModelOptions, Any], bool] = lambda model, value: False


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


TEXT = Values("a text", lambda value: isinstance(value, str))
NUMBER = Values("a number", _is_number)
POSITIVE = Values("a number above 0", lambda value: _is_number(value) and value > 0)
NON_NEGATIVE = Values("a number from 0 up", lambda value: _is_number(value) and value >= 0)
NOT_ZERO = Values("a number other than 0", lambda value: _is_number(value) and value != 0)
COUNT = Values("a whole number from 1 up", lambda value: type(value) is int and value > 0)
PERIOD_OR_FLAGS = Values(
    "a whole number, or a list of 0 and 1",
    lambda value: (
        all(flag in (0, 1) for flag in value)
        if isinstance(value, list)
        else isinstance(value, int) and value >= 0
    ),
)
NAMES = Values(
    "a list of names",
    lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
)


def one_of(*choices: str | None) -> Values:
    return Values(
        f"one of {', '.join(choice or 'null' for choice in choices)}", choices.__contains__
    )


def switch(name: str, meaning: str, default: bool | str = False, **more: Any) -> MegatronField:
    values = Values("a bool", lambda value: isinstance(value, bool))
    return MegatronField(name, meaning, values, default, **more)
