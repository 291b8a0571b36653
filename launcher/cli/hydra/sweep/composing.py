"""Composes the jobs of a grid. Those that differ only in plain values share one composition."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from launcher.cli.hydra.loader import GROUPS, ConfigLoader
from launcher.cli.hydra.overrides import override_key, parse_override
from launcher.options.values import is_under

# No group and no whole section. A section's `name` decides which defaults it gets.
PLAIN_KEY = re.compile(r"(?!hydra\.)\w+(\.\w+)+(?<!\.name)")
REFERS_TO_HYDRA = re.compile(r"\$\{[^}]*hydra")


class JobComposer:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        # By the overrides, with only the keys of those that set a plain value.
        self._shared: dict[tuple[str, ...], DictConfig] = {}

    def compose(self, overrides: list[str], number: int) -> DictConfig:
        """The next call may change the result."""
        plain = dict(_plain_values(overrides))
        shape = tuple(
            override_key(line) if n in plain else line for n, line in enumerate(overrides)
        )
        if (shared := self._shared.get(shape)) is not None:
            # Hydra words the error, if there is one.
            with suppress(OmegaConfBaseException):
                for place, value in plain.items():
                    OmegaConf.update(shared, shape[place], value, force_add=True)
                return shared
        composed = self._loader.load_sweep_config(self._master, overrides)
        composed.hydra.job.num = number
        written: Any = OmegaConf.to_container(composed)
        if not REFERS_TO_HYDRA.search(repr(written | {"hydra": None})):
            self._shared[shape] = shared = composed.copy()
            with open_dict(shared):
                del shared["hydra"]
        return composed


def _plain_values(overrides: list[str]) -> Iterator[tuple[int, Any]]:
    """The places of the overrides that set a key to a number or a word, and have the last say."""
    later: list[str] = []
    for place, line in reversed(list(enumerate(overrides))):
        key, value = override_key(line), _plain_value(line)
        is_touched = is_under(key, later) or any(is_under(other, [key]) for other in later)
        if value is not None and not is_touched:
            yield place, value
        # Hydra applies a group's choice before any value.
        if key not in GROUPS or not re.fullmatch(r"[+\w]+=[\w/.-]+", line):
            later.append(key)


@cache
def _plain_value(line: str) -> Any:
    parsed = parse_override(line)
    if parsed is None or parsed.is_delete() or not PLAIN_KEY.fullmatch(override_key(line)):
        return None
    value = parsed.value()
    is_word = isinstance(value, str) and value != MISSING and "${" not in value
    return value if is_word or isinstance(value, int | float) else None
