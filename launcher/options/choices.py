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
        self.default = default
        self.classes: dict[str, type[Options]] = {}

    def add(self, options_class: type[Options]) -> None:
        name = options_class.model_fields["name"].default
        if not isinstance(name, str):
            raise TypeError(f'{options_class.__name__} needs a field name: Literal["x"] = "x"')
        taken_by = self.classes.get(name, options_class)
        # The same class comes again when its module is reloaded.
        if repr(taken_by) != repr(options_class):
            raise ValueError(f"the {self._group} name {name!r} is taken by {taken_by.__module__}")
        self.classes[name] = options_class

    def names(self) -> list[str]:
        return list(self.classes)

    def name_in(self, values: Any) -> Any:
        """The choice that a section's values pick, which may be unknown."""
        return values.get("name", self.default) if isinstance(values, Mapping) else self.default

    def options_class(self, name: str) -> type[Options]:
        """Raises pydantic's ValidationError, located at `name`, for an unknown name."""
        if isinstance(name, str) and name in self.classes:
            return self.classes[name]
        message = (
            f"unknown {self._group} {name!r}. The choices are {', '.join(self.classes)}."
            + did_you_mean(str(name).lower(), self.classes)
        )
        error = PydanticCustomError("unknown_choice", "{message}", {"message": message})
        raise ValidationError.from_exception_data(
            self._group, [{"type": error, "loc": ("name",), "input": name}]
        )

    def parse(self, values: Mapping[str, Any] | Options) -> Options:
        if isinstance(values, Section) and type(values) in self.classes.values():
            return values
        given = dict(values) if isinstance(values, Mapping) else values
        return self.options_class(self.name_in(values)).model_validate(given)
