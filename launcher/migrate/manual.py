"""Writes the tables of docs/reference/flags.md into the file that it is given."""

import sys
from pathlib import Path

from launcher.migrate import table
from launcher.migrate.table import FlagRow

MARKER = "<!-- The rest is generated from launcher/migrate/flags.yaml. -->"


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


def tables() -> str:
    lines = []
    for title, rows in table.sections().items():
        lines += ["", f"### {title}", "", "| flag | here |", "|---|---|"]
        for row in rows:
            flags = " ".join(_code(f"--{entry.name}") for entry in table.entries_of(row))
            lines.append(f"| {flags} | {_fate(row)} |")
    return "\n".join(lines) + "\n"


def updated(page: str) -> str:
    return f"{page.partition(MARKER)[0]}{MARKER}\n{tables()}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
