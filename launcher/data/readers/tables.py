"""CSV and TSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from launcher.data.readers.opening import numbered_lines, suffix_of
from launcher.data.readers.records import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    BadRow,
    Record,
    Records,
    plain_key,
)
from launcher.errors import UserError, shorten
from launcher.options.dataset import DatasetOptions

SEPARATORS = ",\t;|"
HEADER_WITHIN_LINES = 30
FENCE = "```"
# No program that writes tables would quote this cell, unless it quotes the header too.
NEEDLESS_QUOTES = re.compile(r'(?:^|\t)"[^",;\t\n]+"(?:\t|$)')
QUOTES_HINT = "If quotes are part of the text, add dataset.quoted_cells=false"

# How many of these names are columns that we can read; 0 when they make no known form.
HeaderScore = Callable[[Iterable[str]], int]


def find_header(
    text: IO[str], score: HeaderScore, separators: str = SEPARATORS
) -> tuple[int, str] | None:
    """The header's line and its separator. A title above it names fewer columns."""
    lines = list(islice(io.StringIO(text.read(1 << 16)), HEADER_WITHIN_LINES))
    text.seek(0)
    best, found = 0, None
    for number, line in enumerate(lines, start=1):
        for separator in separators:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                if (points := score(cells)) > best:
                    best, found = points, (number, separator)
    return found


def read_table(text: IO[str], path: Path, score: HeaderScore, options: DatasetOptions) -> Records:
    # A header of one column fits every separator, so the suffix has the first say.
    prefers_tabs = options.is_read_as_now and suffix_of(path) != ".csv"
    found = find_header(text, score, "\t" * prefers_tabs + SEPARATORS)
    if found is None:
        first = next((line for _, line in numbered_lines(text, path) if line.strip()), None)
        if first is None:
            return
        raise UserError(
            f"{path}, line 1: found no header with columns such as text, or instruction and "
            f"output, in {shorten(first.strip())}. Add a header, or name your columns, as in "
            "dataset.columns.instruction=question dataset.columns.output=answer."
        )
    header_line, separator = found
    lines = (line for _, line in numbered_lines(text, path))
    above = list(islice(lines, header_line - 1))
    # A table that was pasted from a chat may have kept its fence.
    fence = [FENCE] if options.is_read_as_now and any(x.startswith(FENCE) for x in above) else None
    first = next(lines)
    spaced = f"{separator} " in first
    header = next(csv.reader([first], delimiter=separator, skipinitialspace=True))
    names = [plain_key(name) for name in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{path}, line {header_line}: there are two columns named {name}.")

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    # Tab-separated files are written with quoting and without.
    may_be_unquoted = separator == "\t" and options.quoted_cells is None and '"' not in first
    written: list[str] = []
    reader = csv.reader(
        _recorded(lines, written),
        delimiter=separator,
        skipinitialspace=spaced,
        strict=True,
        quoting=csv.QUOTE_NONE if options.quoted_cells is False else csv.QUOTE_MINIMAL,
    )
    while True:
        written.clear()
        where = f"{path}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = (
                f'a quoted cell does not end properly ({error}). Write a quote inside it as ""'
            )
            problem = TOO_LONG if "field limit" in str(error) else f"{problem}. {QUOTES_HINT}"
            raise UserError(f"{where}: {problem}.") from None
        if cells is None:
            return
        if cells == fence:
            continue
        if (
            may_be_unquoted
            and options.is_read_as_now
            and _reads_both_ways(written, cells, len(header))
        ):
            raise UserError(
                f"{where}: it is unclear whether the quotes in {shorten(''.join(written))} enclose "
                f"a cell. {QUOTES_HINT}, and otherwise dataset.quoted_cells=true."
            )
        if any(cell.strip("\x1a \t") for cell in cells) and not _repeats(cells, names):
            yield Record(where, _fields(header, cells, separator), from_table=True)


def _recorded(lines: Iterable[str], record: list[str]) -> Iterator[str]:
    for line in lines:
        record.append(line)
        yield line


def _reads_both_ways(lines: list[str], cells: list[str], columns: int) -> bool:
    """Whether the lines of a tab-separated row make as much sense with their quotes as text."""
    if len(lines) == 1:
        return bool(NEEDLESS_QUOTES.search(lines[0]))
    holds_rows = any("\t" in cell and "\n" in cell for cell in cells)
    return holds_rows or all(line.count("\t") == columns - 1 for line in lines if line.strip())


def _repeats(cells: list[str], names: list[str]) -> bool:
    return (
        len(names) > 1
        and all(
            len(cell) < 100 and plain_key(cell) == name
            for cell, name in zip(cells, names, strict=False)
        )
        and len(cells) == len(names)
    )


def _fields(header: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadRow:
    named = max(place for place, name in enumerate(header, start=1) if name.strip())
    if any(cell.strip() for cell in cells[named:]):
        return BadRow(
            f"the row has {len(cells)} cells but the header has {named}. "
            f"Put a cell that holds {separator!r} in double quotes"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
