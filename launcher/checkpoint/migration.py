"""What earlier releases stored, brought up to this one: configs, and gaps in their records.

A key says by its own traits (`IfAbsent`, `Formerly`) what it was in older runs. Two leniencies
are needed below this package, by the rules: `without_mere_label` and `Manifest.reference`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from launcher.errors import ConfigError, UserError
from launcher.families.config_json import shape_from_config
from launcher.families.family import Json
from launcher.families.registry import without_mere_label
from launcher.options.keys import with_absent_keys
from launcher.options.model import ModelOptions
from launcher.options.traits import Follows, Formerly, IfAbsent, InRun
from launcher.options.values import Values, flatten, get_key, still_held, with_keys
from launcher.rules.megatron.consequences import inherited_fields
from launcher.schema import STORED, UNIONS, Config, config_keys, section_class


@dataclass(frozen=True)
class StoredConfig:
    """Read every stored config through this, so that a new key cannot make it look changed."""

    values: Values
    # The keys that nobody typed, as in `Config.implied`.
    implied: Values

    @classmethod
    def of(cls, written: Mapping[str, Any], implied: Values | None = None) -> Self:
        """`implied` is the run's record. Release 0.1 kept none, and a checkpoint keeps none."""
        if isinstance(model := written.get("model"), Mapping):
            written = {**written, "model": without_mere_label(model)}
        values = with_absent_keys(Config, written)
        for name in (*UNIONS, "finetune"):
            # From what was written, because a choice may lack keys of the union's base class.
            section = written.get(name, values[name])
            values[name] = with_absent_keys(section_class(name, section), section)
        written_keys = flatten(written)
        added = [key for key in flatten(values) if key not in written_keys]
        values = _filled_by_the_rules(values, added)
        implied = _guess_implied(values) if implied is None else still_held(implied, values)
        return cls(values, implied | {key: get_key(values, key) for key in added})

    def earlier_defaults(self, implied_now: Values) -> Values:
        """The stored values of keys that nobody typed, then or now, and whose default is new."""
        return {
            name: stored
            for name, stored in self._of_earlier_release.items()
            if implied_now.get(name, stored) != stored
        }

    @cached_property
    def _of_earlier_release(self) -> Values:
        keys = config_keys(self.values)

        def is_as_if_absent(name: str) -> bool:
            return name in self.implied and self.implied[name] == keys[name].value_if_absent

        def has_earlier_default(name: str, stored: Any) -> bool:
            if (former := keys[name].trait(Formerly)) is None:
                return keys[name].trait(IfAbsent) is not None and is_as_if_absent(name)
            # A sweep keeps no record of what was typed, so there the value must tell.
            was_implied = name in self.implied or stored == former.value
            return was_implied and is_as_if_absent(former.until)

        return {
            name: stored
            for name in keys
            if has_earlier_default(name, stored := get_key(self.values, name))
        }


def _filled_by_the_rules(values: Values, added: list[str]) -> Values:
    keys = config_keys(values)
    open_keys = [
        name
        for name in added
        if name in keys and keys[name].is_open(get_key(values, name))
        if keys[name].trait(IfAbsent) is None
    ]
    if open_keys:
        # Whoever goes on to use an invalid config reports its problems. Reading imports nothing.
        with suppress(ConfigError):
            config = Config.model_validate(values | {"plugins": []}, context=STORED)
            filled = config.model_dump(mode="json")
            return with_keys(values, {name: get_key(filled, name) for name in open_keys})
    return values


def _guess_implied(values: Values) -> Values:
    """Without a record, a key that equals the one that it follows is taken to have followed it.

    And a key with the default that only `Config(...)` in Python once gave it was not typed.
    """
    return {
        name: get_key(values, name)
        for name, key in config_keys(values).items()
        if (
            (follows := key.trait(Follows))
            and get_key(values, name) == get_key(values, follows.cause)
        )
        or (key.trait(InRun) and get_key(values, name) == key.value_if_absent)
    }


def idle_inherited_keys(old: Values, new: Values) -> list[str]:
    """Release 0.1 took `megatron` fields that change nothing along with first weights.

    So it is no change that a new config lacks them.
    """
    fields = old.get("megatron", {})
    idle = fields.keys() - inherited_fields(fields) - new.get("megatron", {}).keys()
    return [f"megatron.{name}" for name in idle]


def with_layer_types_of(base_config: Json, model: ModelOptions) -> ModelOptions:
    """Release 0.1 did not record which layers slide, as no row was longer than the window."""
    if model.sliding_window is not None and model.layer_types is None:
        with suppress(UserError):
            types = shape_from_config(base_config).get("layer_types")
            return model.model_copy(update={"layer_types": types})
    return model
