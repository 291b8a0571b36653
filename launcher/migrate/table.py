"""Loads flags.yaml, the one table from flag to key."""

from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict


class FlagRow(BaseModel):
    """Flags that share a fate. The file's first lines explain the fields."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    flags: str
    key: str | None = None
    value: Any = None
    default: Any = None
    choices: dict[str, Any] | None = None
    rule: str | None = None
    note: str = ""
    unneeded: str | None = None
    unsupported: str | None = None
    harmless: bool = False
    neutral: tuple[str, ...] = ()
    spares_weights: bool = False


class FlagEntry(NamedTuple):
    name: str
    takes: str  # switch, int, float, text, path, list, some (at least one word) or any
    row: FlagRow


def entries_of(row: FlagRow) -> list[FlagEntry]:
    entries = []
    for word in row.flags.split():
        name, equals, takes = word.partition("=")
        takes = takes or ("some" if equals else "any" if "*" in name else "switch")
        entries.append(FlagEntry(name, takes, row))
    return entries


@cache
def sections() -> dict[str, list[FlagRow]]:
    text = Path(__file__).with_name("flags.yaml").read_text(encoding="utf-8")
    table = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {title: [FlagRow(**row) for row in rows] for title, rows in table.items()}


def rows() -> list[FlagRow]:
    return [row for section in sections().values() for row in section]


@cache
def entries() -> dict[str, FlagEntry]:
    return {entry.name: entry for row in rows() for entry in entries_of(row)}


def look_up(name: str) -> FlagEntry | None:
    """By its whole name first. Megatron's parser takes no abbreviations, so neither does this."""
    if name in entries():
        return entries()[name]
    # Two flags that ran together for want of a space must not pass for one.
    if "--" in name or not name.isascii():
        return None
    patterns = (entry for entry in entries().values() if "*" in entry.name)
    return next((entry for entry in patterns if fnmatchcase(name, entry.name)), None)
