"""Keys that name steps: as [[from_step, value], ...], or as every so many."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any


def is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def rising_stages(given: Any, validate: Callable[[Any], Any], value_name: str) -> Any:
    are_pairs = isinstance(given, list | tuple) and all(map(is_pair, given))
    if given is not None and not (given and are_pairs):
        raise ValueError(f"write it as [[from_step, {value_name}], ...], or null")
    stages = validate(given)
    steps = [first_step for first_step, _ in stages or ()]
    if steps and steps[0] != 1:
        raise ValueError(f"it must begin at step 1, not {steps[0]}")
    if any(earlier >= later for earlier, later in pairwise(steps)):
        raise ValueError(f"its steps must rise, but are {steps}")
    return stages


def is_multiple(step: int, every: int | None) -> bool:
    """An `every` of 0 or None means never."""
    return bool(every and step % every == 0)
