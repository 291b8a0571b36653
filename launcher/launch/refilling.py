"""Fits a finished config to another layout, by having the rules fill some of its keys again."""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.errors import ConfigError
from launcher.options.traits import FREE_ON_RESUME, REFILLABLE, RUN_LENGTH
from launcher.options.values import Values, get_key, is_under, show_value, still_held, with_keys
from launcher.schema import Config, config_keys, keys_with


def validate_refilling(values: Values, implied: Values, given: Iterable[str]) -> Config:
    """Validate a finished config's `values`, in which the keys `given` have just been set.

    If they are valid, nothing changes. Otherwise the rules fill the `implied` keys again, but
    only those that have no bearing on what is learned. Last, REFILLABLE keys give way.
    """
    given = tuple(given)
    implied = {
        key: value for key, value in still_held(implied, values).items() if not is_under(key, given)
    }
    attempt = _Attempt.of(values, implied, cleared=[])
    if attempt.config is not None:
        return attempt.config

    stale = _implied_layout_keys(values, implied)
    if stale:
        attempt = _Attempt.of(values, implied, stale)
    yielding = [
        key
        for key in keys_with(REFILLABLE, values)
        if get_key(values, key) is not None and not is_under(key, [*given, *stale])
    ]
    config, cleared = _give_way(attempt, yielding)
    refilled = config.model_dump(mode="json")
    return config.with_warnings(
        f"{key}: {show_value(get_key(values, key))} no longer fits, so it is now "
        f"{show_value(get_key(refilled, key))}."
        for key in cleared
    )


def _implied_layout_keys(values: Values, implied: Values) -> list[str]:
    """The keys that the rules filled, and may fill again without changing what the run learns."""
    free = keys_with(FREE_ON_RESUME, values)
    return [
        name
        for name, key in config_keys(values).items()
        if implied.get(name) is not None and key.is_open(key.default)
        if is_under(name, free) and not key.has(RUN_LENGTH)
    ]


@dataclass(frozen=True)
class _Attempt:
    """The outcome of validating `values` with some keys set to null."""

    values: Values
    implied: Values
    cleared: list[str]
    config: Config | None
    problems: list[str]

    @staticmethod
    def of(values: Values, implied: Values, cleared: list[str]) -> "_Attempt":
        try:
            config = Config.restore(with_keys(values, dict.fromkeys(cleared)), implied)
        except ConfigError as error:
            return _Attempt(values, implied, cleared, None, error.problems)
        return _Attempt(values, implied, cleared, config, [])

    def clearing(self, key: str) -> "_Attempt":
        return self.of(self.values, self.implied, [*self.cleared, key])

    def keeping(self, key: str) -> "_Attempt":
        return self.of(self.values, self.implied, [other for other in self.cleared if other != key])


def _give_way(attempt: _Attempt, keys: list[str]) -> tuple[Config, list[str]]:
    """The valid config, and which of `keys` had to be cleared for it."""
    closest = attempt
    while attempt.config is None:
        trials = (attempt.clearing(key) for key in keys if key not in attempt.cleared)
        # A key is in the way if a problem goes with it. Another problem may then come to light.
        further = next((t for t in trials if set(attempt.problems) - set(t.problems)), None)
        if further is None:
            raise ConfigError(closest.problems)
        attempt = further
        closest = min(closest, attempt, key=lambda trial: len(trial.problems))
    config = attempt.config
    # A key that was cleared early may fit again, now that the later ones have given way.
    for key in [key for key in attempt.cleared if key in keys][:-1]:
        if (trial := attempt.keeping(key)).config is not None:
            attempt, config = trial, trial.config
    return config, [key for key in attempt.cleared if key in keys]
