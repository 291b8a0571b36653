"""The base class of every section, and the value types that they share."""

import os
import re
from contextlib import suppress
from pkgutil import resolve_name
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """Strict and frozen: an unknown key or a value of the wrong type is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )


def _number_from_text(value: Any) -> Any:
    # YAML 1.1 reads 2e-5 as text, and so does ${oc.env:...} any number.
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, str) and value.isascii() and value.isdigit():
        return int(value)
    value = _number_from_text(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _path_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) or (
        isinstance(value, str) and value.lower() in ("no", "off", "false", "none", "null")
    ):
        raise ValueError(
            f"{value!r} is not a path. Write null for no path, or ./NAME for a file of that name"
        )
    if isinstance(value, int | float):
        raise ValueError(f"the path was read as the number {value}. Put it in quotes")
    if isinstance(value, str) and (not value.strip() or "\0" in value):
        raise ValueError("the path is empty or holds a NUL. Write null for no path")
    if isinstance(value, str) and re.match(r"(?!hf:)\w+://.*[@?]", value):
        raise ValueError(
            "a URL with a login or a query cannot be used as a path. Download the file first"
        )
    return os.path.expanduser(value) if isinstance(value, str) else value


def _as_tuple(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


def _name_of_function(value: Any) -> Any:
    """A Python program may give the function or the class itself."""
    if isinstance(value, str) or value is None:
        return value
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if resolve_name(name) is value:
            return name
    if callable(value) or type(value).__module__ != "builtins":
        raise ValueError(
            "give a function or a class (not an instance or a lambda), defined at the top of "
            "a cell or module"
        )
    return value


def _function_reference(value: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", value):
        raise ValueError("write it as package.module:function")
    return value


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{pattern!r} is not a regular expression ({error}). "
            "It is searched for in each name, so `bias` needs no `*`"
        ) from None
    return pattern


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _off_means_none(value: Any) -> Any:
    if value is None or value is False or _lower_case(value) in ("no", "off"):
        return "none"
    return _lower_case(value)


Item = TypeVar("Item")

Number = Annotated[float, BeforeValidator(_number_from_text)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number_from_text)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number_from_text)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number_from_text)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number_from_text)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
# The format tells the command line which overrides to quote, and `plan` which paths to look for.
PathText = Annotated[str, Field(json_schema_extra={"format": "path"}), BeforeValidator(_path_text)]
FunctionReference = Annotated[
    str, BeforeValidator(_name_of_function), AfterValidator(_function_reference)
]
NamePattern = Annotated[str, Field(min_length=1), AfterValidator(_regular_expression)]
# A list in YAML, a tuple once validated. One bare string counts as a list of one.
Items = Annotated[tuple[Item, ...], BeforeValidator(_as_tuple)]
# Markers for a Literal choice.
AnyCase = BeforeValidator(_lower_case)
OffMeansNone = BeforeValidator(_off_means_none)
