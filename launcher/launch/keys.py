"""The keys that depend on the caller: paths, made absolute, and what a notebook defines."""

import os
from functools import cache
from typing import Any

from launcher.options.hub_path import is_hub_path
from launcher.options.store_url import is_store_url
from launcher.options.traits import PATH_OR_TEXT
from launcher.options.values import get_key, with_keys
from launcher.schema import Config, config_keys


@cache
def path_keys() -> tuple[str, ...]:
    """The keys that the schema marks with `format: path`."""
    return tuple(name for name, key in config_keys().items() if key.is_path)


def with_absolute_paths(config: Config) -> Config:
    """The same config, meaning the same files from any working directory."""
    values = config.model_dump(mode="json")
    # By the values, because a plugin's class has keys of its own.
    keys = {name: key for name, key in config_keys(values).items() if key.is_path}

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(key, item) for item in value]
        if is_hub_path(value) or is_store_url(value):
            return value
        if keys[key].has(PATH_OR_TEXT) and not os.path.exists(value):
            return value
        # Dropping "link/.." from a path would change the file that it names.
        return os.path.realpath(value) if ".." in value.split("/") else os.path.abspath(value)

    paths = {key: absolute(key, path) for key in keys if (path := get_key(values, key))}
    changed = with_keys(values, paths)
    return config if changed == values else Config.restore(changed, config.implied)


def defined_by_caller(config: Config) -> list[str]:
    """The functions and classes in the config that belong to the notebook or the main script."""
    references = (config.train.loss, config.model.spec, *config.train.callbacks)
    return [each for each in references if each and each.startswith("__main__:")]
