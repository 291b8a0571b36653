"""The few settings that tell runs apart, out of the many that follow from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.checkpoint.migration import StoredConfig
from launcher.hiding import without_secrets
from launcher.options.traits import INCIDENTAL
from launcher.options.values import Values, differences, get_key, is_under
from launcher.schema import keys_with

SEED = "train.seed"


class Typed(NamedTuple):
    """A run's overrides, where they are known, and its config. A refused one has no config."""

    overrides: Sequence[str]
    config: Values

    @property
    def given(self) -> dict[str, str]:
        pairs = (line.partition("=") for line in self.overrides)
        return {key.lstrip("+~"): value.strip("'") for key, _, value in pairs}

    def setting(self, key: str) -> Any:
        value = get_key(self.config, key)
        if value is None or isinstance(value, dict):
            return self.given.get(key, value and value.get("name"))
        return without_secrets(value) if isinstance(value, str) else value


def settings_by_run(runs: Sequence[Typed]) -> list[Values]:
    """Each run's value of the overrides that differ, and of any other key that is needed."""

    def distinct(keys: Sequence[str]) -> int:
        return len({repr([run.setting(key) for key in keys]) for run in runs})

    given = dict.fromkeys(key for run in runs for key in run.given if key != "run_dir")
    keys = [key for key in given if distinct([key]) > 1]
    for key in differing_keys([run.config for run in runs]) if distinct(keys) < len(runs) else ():
        if distinct([*keys, key]) > distinct(keys):
            keys.append(key)
    return [{key: run.setting(key) for key in keys} for run in runs]


def differing_keys(configs: Sequence[Values]) -> list[str]:
    """Those that say most come first: a user's variables and choices. The seed comes late."""
    values = [StoredConfig.of(config).values for config in configs if config]
    keys = dict.fromkeys(key for other in values[1:] for key in differences(values[0], other))
    incidental = keys_with(INCIDENTAL)

    def place(key: str) -> tuple[bool, ...]:
        return not key.startswith("vars."), is_under(key, incidental), key == SEED

    return sorted(keys.keys() - {"run_dir"}, key=lambda key: (place(key), list(keys).index(key)))
