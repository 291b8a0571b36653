"""A discriminated union of sections that stays open, so that plugins can add to it."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from launcher.errors import did_you_mean
from launcher.options.base import Section

Options = TypeVar("Options", bound=Section)


class Choices(Generic[Options]):
    def __init__(self, group: str, default: str) -> None:
        self._group = group
        self._default = default
        self._classes: dict[str, type[Options]] = {}

    def add(self, options_class: type[Options]) -> None:
        name = options_class.model_fields["name"].default
        if not isinstance(name, str):
            raise TypeError(f'{options_class.__name__} needs a field name: Literal["x"] = "x"')
        taken_by = self._classes.get(name, options_class)
        # The same class comes again when its module is reloaded.
        if repr(taken_by) != repr(options_class):
            raise ValueError(f"the {self._group} name {name!r} is taken by {taken_by.__module__}")
        self._classes[name] = options_class

    def names(self) -> list[str]:
        return list(self._classes)

    def options_class(self, name: str) -> type[Options]:
        """Raises pydantic's ValidationError, located at `name`, for an unknown name."""
        if isinstance(name, str) and name in self._classes:
            return self._classes[name]
        message = (
            f"unknown {self._group} {name!r}. The choices are {', '.join(self._classes)}."
            + did_you_mean(str(name).lower(), self._classes)
        )
        error = PydanticCustomError("unknown_choice", "{message}", {"message": message})
        raise ValidationError.from_exception_data(
            self._group, [{"type": error, "loc": ("name",), "input": name}]
        )

    def parse(self, values: Mapping[str, Any] | Options) -> Options:
        if not isinstance(values, Mapping):
            known = type(values) in self._classes.values()
            return values if known else self._classes[self._default].model_validate(values)
        return self.options_class(values.get("name", self._default)).model_validate(dict(values))
