"""The three ways in which a check ends."""

from dataclasses import dataclass, field
from typing import Literal


class CheckFailedError(Exception):
    """The machine computed something wrong, or could not compute it."""


class CheckSkippedError(Exception):
    """The check cannot run here. The message says why."""


@dataclass(frozen=True)
class Result:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    measurements: dict[str, float] = field(default_factory=dict)


def verdict(is_right: bool, detail: str, **measurements: float) -> Result:
    return Result("passed" if is_right else "failed", detail, measurements)
