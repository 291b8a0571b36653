"""What a Python program may give in place of a section: a choice's name, or rows of data."""

from collections.abc import Mapping
from typing import Any

from launcher.errors import ConfigError, UserError
from launcher.files.rows import are_rows, written
from launcher.options.values import Values

NAMED_SECTIONS = ("optimizer", "schedule", "finetune", "dataset")


def spelled_out(given: Mapping[str, Any]) -> Values:
    values = dict(given)
    for name in NAMED_SECTIONS:
        if isinstance(values.get(name), str):
            values[name] = {"name": values[name]}
    if are_rows(values.get("dataset")):
        values["dataset"] = {"path": values["dataset"]}
    if isinstance(dataset := values.get("dataset"), Mapping):
        try:
            paths = {
                key: written(dataset[key], f"dataset.{key}", dataset.get("cache_dir"))
                for key in ("path", "val_path")
                if are_rows(dataset.get(key))
            }
        except UserError as error:
            raise ConfigError([str(error)]) from None
        if paths:
            values["dataset"] = {"name": "files", **dataset, **paths}
    return values
