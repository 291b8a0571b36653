"""Reads a pickle into inert records: nothing that it names is imported or called."""

import io
import pickle
import pickletools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self
from zipfile import BadZipFile

from launcher.errors import UserError, first_line

# What a reader meets when a file holds other things than it should.
_SIGNS_OF_DAMAGE = (
    *(pickle.UnpicklingError, BadZipFile, EOFError, LookupError, TypeError, ValueError),
    *(AttributeError, ArithmeticError, RecursionError, MemoryError, NotImplementedError),
)
# Hashing a tuple recurses in C, which no exception would stop.
MOST_TUPLES_IN_A_ROW = 100


class Inert:
    """Stands for an object, or for a function's result, and keeps what it would be made from."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.state, record.items = arguments, None, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        full_name = f"{module}.{name}"
        if full_name not in self._classes:
            self._classes[full_name] = type("Inert", (Inert,), {"name": full_name})
        return self._classes[full_name]

    def persistent_load(self, key: Any) -> Any:
        return key


def read_pickle(data: bytes) -> Any:
    """Plain values stay as they are, and any other object becomes an `Inert`."""
    tuples_in_a_row = 0
    # This pass checks each length against the data, before the unpickler allocates by it.
    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        name = operation.name
        if not name.endswith(("PUT", "MEMOIZE")):
            tuples_in_a_row = tuples_in_a_row + 1 if name.startswith("TUPLE") else 0
        is_far_memo = name.endswith("PUT") and not 0 <= argument <= count  # type: ignore[operator]
        is_long_frame = name == "FRAME" and argument > len(data)  # type: ignore[operator]
        is_deep = tuples_in_a_row > MOST_TUPLES_IN_A_ROW
        if is_far_memo or is_long_frame or is_deep or name.startswith("EXT"):
            raise pickle.UnpicklingError(f"its pickle has an impossible {name}")
    return _InertUnpickler(data).load()


def entries(value: Any) -> dict[Any, Any]:
    """The items of a dict or an OrderedDict, or the attributes of an object."""
    if isinstance(value, Inert):
        value = value.items if value.name.startswith("collections.") else value.state
    if not isinstance(value, dict):
        raise TypeError("a table is missing")
    return value


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def counts(value: Any) -> tuple[int, ...]:
    """The numbers of a tuple or a torch.Size."""
    numbers = value.arguments[0] if isinstance(value, Inert) else value
    if not isinstance(numbers, tuple | list) or len(numbers) > 8 or not all(map(is_count, numbers)):
        raise ValueError("a shape or an offset is impossible")
    return tuple(numbers)


def printable(text: Any) -> str:
    """A file's own text, made safe for a terminal."""
    return ascii(text[:200])[1:-1] if isinstance(text, str) else "?"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Whatever goes wrong in reading it becomes an error that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or 'it is cut or damaged'}.") from error
    except _SIGNS_OF_DAMAGE as error:
        reason = printable(first_line(error))
        raise UserError(f"{path} is cut, damaged or no Megatron checkpoint: {reason}.") from error
