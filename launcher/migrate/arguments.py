"""Reads a command's flags by the table, and carries over those that map straight to a key."""

import math
import re
from collections.abc import Sequence
from typing import Any

from launcher.errors import UserError, did_you_mean
from launcher.migrate import table
from launcher.migrate.draft import Fate, FlagOutcome, Migration, Missing
from launcher.migrate.invocation import is_flag
from launcher.migrate.secrets import is_secret
from launcher.migrate.table import FlagEntry

MOST_FLAGS = 1000
_FLAG_BLOCK = re.compile(r"\$([@*]|\w*(ARGS|OPTS|OPTIONS|FLAGS|PARAMS)\w*)", re.IGNORECASE)
_ONE_VALUE = ("int", "float", "text", "path")


def flag_name(word: str) -> str:
    return word[2:].partition("=")[0].replace("_", "-")


def read_arguments(draft: Migration, words: Sequence[str]) -> None:
    groups: list[list[str]] = [[""]]
    for word in words:
        if is_flag(word):
            name, equals, value = word.partition("=")
            # A quoted "--flag value" that stayed one word is plainly meant as two.
            groups.append([name, value] if equals and " " not in name else word.split())
        elif word.strip(" \\"):
            groups[-1].append(word)
    if len(groups) > MOST_FLAGS:
        raise UserError(f"the command has over {MOST_FLAGS} flags, which is too many for a run")
    for written, *values in groups:
        entry = table.look_up(flag_name(written)) if written else None
        values, extra = _own_values(draft, entry, values) if written else ([], values)
        for word in extra:
            _stray_word(draft, word, written)
        if written:
            read_flag(draft, written, entry, values)


def _own_values(
    draft: Migration, entry: FlagEntry | None, words: list[str]
) -> tuple[list[str], list[str]]:
    """Splits the words after a flag into its values and the rest."""
    takes = entry.takes if entry else "any"
    if takes == "switch":
        return [], words
    if takes in _ONE_VALUE and not (words[:1] and words[0].lower() == "your"):
        return words[:1], words[1:]
    for index, word in enumerate(words):
        unknown = draft.unknowns.whole(word)
        if unknown is None or (index == 0 and takes != "any"):
            continue
        follows_weight = re.fullmatch(r"[0-9.]+", words[index - 1]) and takes == "list"
        holds_flags = "--" in unknown.source or _FLAG_BLOCK.fullmatch(unknown.source)
        may_hold_flags = takes != "list" or unknown.kind == "computed" or draft.has_unread_source
        if holds_flags or (may_hold_flags and not follows_weight):
            return words[:index], words[index:]
    return words, []


def _stray_word(draft: Migration, word: str, after: str) -> None:
    unknown, shown = draft.unknowns.whole(word), draft.unknowns.show(word)[:200]
    if unknown is None:
        where = f" after {draft.unknowns.show(after)}" if after else ""
        draft.report("unsupported", f"{shown!r}{where}", "no flag takes this word")
    elif unknown.kind == "computed":
        draft.report("unsupported", shown, "it may hold flags, and only a run would tell which")
    elif unknown.kind == "variable" and draft.has_unread_source:
        draft.report("unsupported", shown, "it may hold flags from a file that was not read")
    else:
        draft.notes.append(f"{shown} is not set by the script, so it was taken as empty")


def read_flag(draft: Migration, written: str, entry: FlagEntry | None, words: list[str]) -> None:
    name, shown = flag_name(written), draft.unknowns.show(written)[:100]
    text = draft.unknowns.show(" ".join(words))
    with_value = shown if is_secret(name, text) or len(text) > 80 else f"{shown} {text}".strip()
    if entry is None:
        hint = did_you_mean(name, [n for n in table.entries() if "*" not in n], prefix="--")
        detail = f"the flag is not known, and may change the model or the loss.{hint}"
        draft.outcomes[name] = FlagOutcome(with_value, "unsupported", detail.removesuffix("."))
        return
    row = entry.row
    if row.unneeded:
        draft.outcomes[name] = FlagOutcome(shown, "unneeded", row.unneeded)
    elif row.unsupported and text in row.neutral:
        draft.outcomes[name] = FlagOutcome(with_value, "unneeded", "at this value it does nothing")
    elif row.unsupported:
        fate: Fate = "harmless" if row.harmless else "unsupported"
        draft.outcomes[name] = FlagOutcome(with_value, fate, row.unsupported)
    else:
        # Stays so unless a key or a rule takes the flag, so that nothing is dropped silently.
        draft.outcomes[name] = FlagOutcome(
            with_value, "unsupported", "it fits nothing else in this run"
        )
        _carry(draft, name, entry, words)


def _carry(draft: Migration, name: str, entry: FlagEntry, words: list[str]) -> None:
    problem = None
    try:
        value = _convert(draft, entry, words)
    except ValueError as error:
        problem = str(error)
        value = Missing(f"was {draft.outcomes[name].written}")
    draft.flags.pop(name, None)
    draft.flags[name] = value
    if entry.row.key:
        draft.set(entry.row.key, entry.row.value if entry.takes == "switch" else value, name)
    if problem:
        draft.report("unsupported", draft.outcomes.pop(name).written, problem)


def _convert(draft: Migration, entry: FlagEntry, words: list[str]) -> Any:
    if entry.takes == "switch":
        return True
    if not words:
        if entry.name == "dataset-additional-keys":
            return []
        raise ValueError("it has no value")
    if words[0].lower() == "your" and words[1:]:
        return Missing(f"was the placeholder {' '.join(words)!r}")
    words = [_at_home(draft, word) for word in words]
    if draft.unknowns.within("".join(words)):
        return Missing(f"was {draft.unknowns.show(' '.join(words))[:300]}")
    if entry.takes == "list":
        return [part for word in words for part in word.split()] if entry.row.key else words
    text = words[0]
    if (choices := entry.row.choices) is not None:
        for choice, value in choices.items():
            if choice.lower() == text.lower():
                return value
        raise ValueError(f"only these are supported: {', '.join(choices)}")
    return _number(text, entry.takes) if entry.takes in ("int", "float") else text


def _at_home(draft: Migration, word: str) -> str:
    start = draft.unknowns.whole(word[:1])
    return "~" + word[1:] if start and start.source == "$HOME" and word[1:2] == "/" else word


def _number(text: str, kind: str) -> int | float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 1e18 or (kind == "int" and not number.is_integer()):
        raise ValueError("this is not a whole number" if kind == "int" else "this is not a number")
    return int(number) if kind == "int" or text.isdigit() else number
