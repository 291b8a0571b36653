"""A config's plain values as dotted keys: reading, comparing and changing them."""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

Values = dict[str, Any]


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
    names = tuple(names)
    # The first test is only quicker.
    return key.startswith(names) and any(f"{key}.".startswith(f"{name}.") for name in names)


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


def still_held(recorded: Mapping[str, Any], values: Mapping[str, Any]) -> Values:
    """The `recorded` keys that have the same value in `values`."""
    flat = flatten(values)
    return {key: value for key, value in recorded.items() if key in flat and flat[key] == value}


def show_value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 and "\n" not in text else f"{text[:60]!r}..."
