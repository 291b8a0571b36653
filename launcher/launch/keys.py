"""A config as dotted keys: reading, comparing and changing its plain values."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import combinations
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from launcher.errors import ConfigError
from launcher.schema import Config

Values = dict[str, Any]

# A saved config holds these filled in to suit its layout and data. Another may need other values.
REFILLABLE_KEYS = (
    "train.micro_batch_size",
    "parallel.sequence",
    "parallel.layers_per_stage",
    "finetune.variable_seq_lengths",
    "dataset.split",
    "parallel.nproc",
)
# These may name something that is no file: a hub id, or a template's text.
MAYBE_PATH_KEYS = ("model.path", "tokenizer.path", "tokenizer.chat_template")


def get_key(values: Mapping[str, Any], key: str) -> Any:
    value: Any = values
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def with_keys(values: Mapping[str, Any], changes: Mapping[str, Any]) -> Values:
    changed = copy.deepcopy(dict(values))
    for key, value in changes.items():
        *parents, name = key.split(".")
        section = changed
        for part in parents:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[name] = value
    return changed


def flatten(values: Mapping[str, Any], prefix: str = "") -> Values:
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def is_under(key: str, names: Iterable[str]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], ignored: Iterable[str] = ()
) -> dict[str, tuple[Any, Any]]:
    """Old and new value of each key that differs. An absent key counts as null."""
    before, after, ignored = flatten(old), flatten(new), tuple(ignored)
    return {
        key: (before.get(key), after.get(key))
        for key in {**before, **after}
        if before.get(key) != after.get(key) and not is_under(key, ignored)
    }


def show_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 and "\n" not in text else f"{text[:60]!r}..."


def validate_refilling(values: Mapping[str, Any], given: Iterable[str]) -> Config:
    """Validate, clearing the fewest filled-in keys that stand in the way. `given` keys stay."""
    given = tuple(given)
    filled = [key for key in REFILLABLE_KEYS if get_key(values, key) is not None]
    keys = [key for key in filled if not is_under(key, given)]
    fewest: ConfigError | None = None
    for size in range(len(keys) + 1):
        for cleared in combinations(keys, size):
            try:
                return Config(**with_keys(values, dict.fromkeys(cleared)))
            except ConfigError as error:
                if fewest is None or len(error.problems) < len(fewest.problems):
                    fewest = error
    assert fewest is not None
    raise fewest


def _is_path(annotation: Any) -> bool:
    if isinstance(annotation, FieldInfo):
        return annotation.json_schema_extra == {"format": "path"} or _is_path(annotation.annotation)
    return any(_is_path(part) for part in get_args(annotation))


def section_class(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) is Annotated:
        return section_class(get_args(annotation)[0])
    is_section = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_section else None


def _path_keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if (section := section_class(field.annotation)) is not None:
            yield from _path_keys(section, f"{prefix}{name}.")
        elif _is_path(field):
            yield prefix + name


@cache
def path_keys() -> tuple[str, ...]:
    """The keys that the schema marks with `format: path`."""
    return tuple(_path_keys(Config, ""))


def with_absolute_paths(config: Config) -> Config:
    """The same config, meaning the same files from any working directory."""

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(key, item) for item in value]
        if value is None or (key in MAYBE_PATH_KEYS and not os.path.exists(value)):
            return value
        # Dropping "link/.." from a path would change the file that it names.
        return os.path.realpath(value) if ".." in value.split("/") else os.path.abspath(value)

    values = config.model_dump(mode="json")
    changed = with_keys(values, {key: absolute(key, get_key(values, key)) for key in path_keys()})
    return config if changed == values else Config(**changed)
