"""Tables and findings on standard output."""

import sys
from collections.abc import Iterable
from contextlib import suppress

import rich.table
from rich.console import Console
from rich.text import Text

from launcher.report.comparing.study import Study, Table


def print_table(table: Table) -> None:
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for column, heading in enumerate(table.headings):
        side = "left" if column in table.text_columns else "right"
        drawn.add_column(Text(heading), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    print_lines([f"\n{table.title}:"] * bool(table.title))
    with suppress(BrokenPipeError):
        Console(width=None if sys.stdout.isatty() else 1000, highlight=False).print(drawn)


def print_lines(lines: Iterable[str]) -> None:
    with suppress(BrokenPipeError):
        for line in lines:
            print(line)


def print_study(study: Study) -> None:
    for table in study.tables:
        print_table(table)
    print_lines([""] * bool(study.findings) + study.findings)
