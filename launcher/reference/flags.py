"""The page of Megatron's flags, from migrate/flags.yaml."""

from launcher.migrate import table
from launcher.migrate.table import FlagRow

INTRODUCTION = """\
# Megatron's flags

What [`migrate`](../guides/migrating.md) makes of each flag. `*` stands for any text, and "Default"
is what it writes when the script has no such flag.
This page is generated from `launcher/migrate/flags.yaml` by `python -m launcher.reference`."""


def _code(value: object) -> str:
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _fate(row: FlagRow) -> str:
    if row.unneeded:
        return f"Not needed: {row.unneeded}"
    if row.unsupported:
        return f"**Unsupported**{'' if row.harmless else ' (exit 2)'}: {row.unsupported}"
    keys = ", ".join(_code(key) for key in (row.key or row.rule or "").split())
    parts = [
        keys if row.value is None else f"{keys} = {_code(row.value)}",
        ", ".join(row.choices or ()) and f"One of {', '.join(row.choices or ())}",
        "" if row.default is None else f"Default {_code(row.default)}",
        row.note,
    ]
    return ". ".join(part for part in parts if part)


def flags_page() -> str:
    lines = [INTRODUCTION]
    for title, rows in table.sections().items():
        lines += ["", f"## {title}", "", "| Flag | Here |", "|---|---|"]
        for row in rows:
            flags = " ".join(_code(f"--{entry.name}") for entry in table.entries_of(row))
            lines.append(f"| {flags} | {_fate(row)} |")
    return "\n".join(lines) + "\n"
