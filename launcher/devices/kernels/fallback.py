"""Lets a run outlive a kernel that passed its trial, and then fails on a real shape."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from launcher.errors import first_line
from launcher.out_of_memory import exhausted_memory

log = logging.getLogger(__name__)
_falls_back = True


@contextmanager
def without_fallbacks() -> Iterator[None]:
    """A trial or a check is of the kernel itself, so there its failure is raised."""
    global _falls_back
    before, _falls_back = _falls_back, False
    try:
        yield
    finally:
        _falls_back = before


def with_fallback(
    name: str, kernel: Callable[..., Any], fallback: Callable[..., Any]
) -> Callable[..., Any]:
    """`kernel` until it first raises, and `fallback` from then on."""
    has_failed = False

    def run(*arguments: Any) -> Any:
        nonlocal has_failed
        if not has_failed:
            try:
                return kernel(*arguments)
            except Exception as error:
                if not _falls_back or exhausted_memory(error):
                    raise
                has_failed = True
                log.warning("Going on without %s, which failed: %s", name, first_line(error))
        return fallback(*arguments)

    return run
