"""Traits: what the launcher must know of a key beside its type, declared on the key's field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel

Value = TypeVar("Value")


@dataclass(frozen=True)
class AlwaysFilled:
    """The rules replace `placeholder`, so no Config holds it. See `Filled`."""

    placeholder: Any = None


# `size: Filled[Count] = Field(UNSET, ...)` may be null in the input, and is an int in a Config.
if TYPE_CHECKING:
    Filled = Annotated[Value, AlwaysFilled()]
else:
    Filled = Annotated[Value | None, AlwaysFilled()]
UNSET: Any = None


def unfilled_keys(section: BaseModel, prefix: str = "") -> Iterator[str]:
    """The keys that promise a value, and hold none."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from unfilled_keys(value, f"{prefix}{name}.")
        elif AlwaysFilled(value) in field.metadata:
            yield prefix + name
