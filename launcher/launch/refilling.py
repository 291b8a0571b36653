"""Fits a finished config to another layout, by having the rules fill some of its keys again."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from launcher.errors import ConfigError
from launcher.options.traits import FREE_ON_RESUME, REFILLABLE, RUN_LENGTH
from launcher.options.values import Values, get_key, is_under, show_value, still_held, with_keys
from launcher.schema import Config, config_keys, keys_with


class _Attempt(NamedTuple):
    """The outcome of validating a config's values with some keys set to null."""

    cleared: list[str]
    config: Config | None
    problems: list[str]


def validate_refilling(values: Values, implied: Values, given: Iterable[str]) -> Config:
    """Validate a finished config's `values`, in which the keys `given` have just been set.

    If they are valid, nothing changes. Otherwise the rules fill the `implied` keys again, but
    only those that have no bearing on what is learned. Last, REFILLABLE keys give way.
    """
    given = tuple(given)
    implied = {
        key: value for key, value in still_held(implied, values).items() if not is_under(key, given)
    }

    def attempt(cleared: list[str]) -> _Attempt:
        try:
            config = Config.restore(with_keys(values, dict.fromkeys(cleared)), implied)
        except ConfigError as error:
            return _Attempt(cleared, None, error.problems)
        return _Attempt(cleared, config, [])

    if (config := attempt([]).config) is not None:
        return config
    stale = _implied_layout_keys(values, implied)
    yielding = [
        key
        for key in keys_with(REFILLABLE, values)
        if get_key(values, key) is not None and not is_under(key, [*given, *stale])
    ]
    config, cleared = _give_way(attempt, stale, yielding)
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


def _give_way(
    attempt: Callable[[list[str]], _Attempt], stale: list[str], keys: list[str]
) -> tuple[Config, list[str]]:
    """The valid config, and which of `keys` had to be cleared for it beside the `stale` ones."""
    last = closest = attempt(stale)
    while last.config is None:
        trials = (attempt([*last.cleared, key]) for key in keys if key not in last.cleared)
        # A key is in the way if a problem goes with it. Another problem may then come to light.
        further = next((t for t in trials if set(last.problems) - set(t.problems)), None)
        if further is None:
            raise ConfigError(closest.problems)
        last = further
        closest = min(closest, last, key=lambda trial: len(trial.problems))
    config, cleared = last.config, last.cleared
    # A key that was cleared early may fit again, now that the later ones have given way.
    for key in cleared[len(stale) : -1]:
        if (trial := attempt([other for other in cleared if other != key])).config is not None:
            config, cleared = trial.config, trial.cleared
    return config, cleared[len(stale) :]
