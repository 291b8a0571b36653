"""The one way to choose among fast kernels, for the layers and for the optimizer's update."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

from launcher.devices.extensions import BrokenExtensionError, UnavailableError
from launcher.errors import first_line

log = logging.getLogger(__name__)
_uses_fast_kernels = True


class NamedKernel(Protocol):
    """What choosing needs to know of a candidate."""

    @property
    def operation(self) -> str: ...
    @property
    def name(self) -> str: ...


AnyCandidate = TypeVar("AnyCandidate", bound=NamedKernel)


class Outcome(NamedTuple):
    """Whether a fast kernel is in use, and why not."""

    name: str
    active: bool
    why: str = ""
    # It is installed and applies here, but does not work.
    broken: bool = False


def turn_off_fast_kernels() -> None:
    """Leave every later choice in this process to plain torch, for a reference run."""
    global _uses_fast_kernels
    _uses_fast_kernels = False


def first_that_work(
    candidates: Iterable[AnyCandidate], load_and_try: Callable[[AnyCandidate], Any]
) -> tuple[dict[str, Any], tuple[Outcome, ...]]:
    """The first kernel that works for each operation, and each candidate's outcome."""
    chosen: dict[str, Any] = {}
    outcomes = []
    for candidate in candidates:
        if candidate.operation in chosen:
            outcomes.append(Outcome(candidate.name, False, "a kernel before it does this"))
            continue
        kernel, outcome = attempt(candidate, load_and_try)
        if outcome.active:
            chosen[candidate.operation] = kernel
        outcomes.append(outcome)
    return chosen, tuple(outcomes)


def attempt(
    candidate: AnyCandidate, load_and_try: Callable[[AnyCandidate], Any]
) -> tuple[Any, Outcome]:
    """One candidate's kernel, or None, and its outcome. A broken kernel costs one warning."""
    name = candidate.name
    if not _uses_fast_kernels:
        return None, Outcome(name, False, "fast kernels are turned off")
    try:
        return load_and_try(candidate), Outcome(name, True)
    except UnavailableError as error:
        return None, Outcome(name, False, str(error))
    except BrokenExtensionError as error:
        return None, Outcome(name, False, str(error), broken=True)
    except Exception as error:  # Optional packages and compilers fail in every way.
        what = "fails to import" if isinstance(error, ImportError) else "failed its trial"
        why = f"it {what}: {first_line(error):.200}"
        log.warning("Not using %s: %s", name, why)
        return None, Outcome(name, False, why, broken=True)
