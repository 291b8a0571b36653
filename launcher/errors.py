"""The kinds of failure that are shown as a short message, without a traceback."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

from launcher.hiding import without_secrets


class _ShownError(Exception):
    """Its text goes to terminals, logs and reports."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class UserError(_ShownError):
    """The user's config or data is wrong. The command exits with status 2."""


class TrainingError(_ShownError):
    """A run failed for a known reason, such as a loss that is not finite. Exit status 1."""


class LostProcessError(TrainingError):
    """A process that a rank needs has died, which a restart may get past."""


class StoppedError(Exception):
    """A signal ended the ranks with nothing saved: before they trained, or on a second Ctrl-C."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class ConfigError(UserError):
    """Every problem found in a config, each as "full.key: what is wrong"."""

    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(map(without_secrets, problems))
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(self.problems)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def shorten(value: object) -> str:
    """A user's value, fit for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def first_few(items: Iterable[str], most: int = 3) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def nearest_choice(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The nearest choice of which `word` may be a slip. A shared ending or start is not enough."""
    near = get_close_matches(word, list(choices), n=10, cutoff=cutoff)
    return next((choice for choice in near if _may_be_a_slip(word, choice)), None)


def _may_be_a_slip(word: str, choice: str) -> bool:
    """Whether their words differ by a typo, an abbreviation, or some left out or added."""
    ours, theirs = (re.findall(r"[^\W_]+", text.lower()) for text in (word, choice))
    typed = "".join(part for part in ours if part not in theirs)
    meant = "".join(part for part in theirs if part not in ours)
    if typed.startswith(meant) or meant.startswith(typed):
        return True
    if len(choice) <= 3 and word[:1] != choice[:1]:  # tp is no slip for mtp
        return False
    # One letter may be wrong, or in a longer word a quarter of them.
    shared = sum(block.size for block in SequenceMatcher(a=typed, b=meant).get_matching_blocks())
    length = max(len(typed), len(meant))
    return length - shared <= max(1, length / 4)


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the nearest choice, or nothing when none is near."""
    nearest = nearest_choice(word, choices)
    return "" if nearest is None else f" Did you mean {prefix}{nearest}?"
