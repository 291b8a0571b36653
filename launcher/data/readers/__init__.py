"""Streams the rows of a user's files, whatever their container."""

import lzma
import re
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import IO

from backports import zstd

from launcher.data.readers.columnar import columnar_container, read_columnar
from launcher.data.readers.fields import Columns
from launcher.data.readers.json_files import read_json
from launcher.data.readers.opening import container_by_name, decoded, decompressed, numbered_lines
from launcher.data.readers.records import MAX_ROW_CHARACTERS, TOO_LONG, Record, Records
from launcher.data.readers.tables import find_header, read_table
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"([^"\n]*)"\s*:')


def read_file(
    path: Path,
    options: DatasetOptions,
    columns: Columns,
    on_progress: Callable[[int], None] = lambda position: None,
) -> Generator[Record, None, None]:
    """`on_progress` hears how many bytes of the file have been read."""
    where = str(path)
    try:
        with path.open("rb") as file:
            for count, record in enumerate(_records(decompressed(file), path, options, columns)):
                where = f"{record.where} or later"
                if count % 16 == 0 and not file.closed:
                    on_progress(file.tell())
                yield record
    except UnicodeError as error:
        raise UserError(f"{where}: not valid in its encoding: {error}. Is it cut off?") from None
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{where}: cannot be read: {reason}.") from None


def may_be_plain_text(path: Path) -> bool:
    return container_by_name(path) in ("text", None)


def holds_json(path: Path) -> bool:
    """By its start, whatever its name and its Unicode encoding."""
    # A file that cannot be read is reported when its turn comes.
    with suppress(UserError, UnicodeError, *READ_ERRORS), path.open("rb") as file:
        text = decoded(decompressed(file), path, DatasetOptions())
        return bool(JSON_START.match(text.read(4096)))
    return False


def for_rows(options: DatasetOptions) -> DatasetOptions:
    """For files of rows beside plain text, for which `dataset.document` is meant."""
    return options.model_copy(update={"document": "line"})


def _records(stream: IO[bytes], path: Path, options: DatasetOptions, columns: Columns) -> Records:
    container = columnar_container(stream) or container_by_name(path)
    text = None
    if container not in ("parquet", "arrow"):
        text = decoded(stream, path, options)
        container = _container_by_content(text, container, columns)
    if container != "text" and options.document != "line":
        raise UserError(
            f"dataset.document: only plain text is split this way, and {path} has rows. "
            "Set dataset.document=line."
        )
    if text is None:
        yield from read_columnar(str(container), stream, path, columns.is_wanted, options)
        return
    with text:
        if container == "json":
            yield from read_json(text, path, columns.is_message)
        elif container == "table":
            yield from read_table(text, path, columns.header_score, options)
        else:
            yield from _read_plain_text(text, path, options.document)


def _container_by_content(text: IO[str], by_name: str | None, columns: Columns) -> str:
    start = text.read(4096)
    text.seek(0)
    if by_name == "text" and columns.format == "text" and not columns.renamed:
        return "text"
    if by_name == "json" or JSON_START.match(start):
        return "json"
    if by_name == "table":
        return "table"
    # Excel saves its "Unicode text" as a table in a .txt file.
    if (columns.conversations or columns.renamed) and find_header(text, columns.header_score):
        return "table"
    return "text"


def _read_plain_text(text: IO[str], path: Path, document: str) -> Records:
    lines: list[str] = []
    first = size = 0
    for number, line in numbered_lines(text, path):
        line = line.rstrip().removesuffix("\x1a")
        if not lines:
            first, size = number, 0
        if line or (lines and document == "file"):
            lines.append(line)
            size += len(line) + 1
            # The last line has no line end. One that is too long by itself never gets here.
            if size - 1 > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {first}: {TOO_LONG}. Try dataset.document=line.")
        if lines and (document == "line" or (document == "paragraph" and not line)):
            yield Record(f"{path}, line {first}", "\n".join(lines))
            lines = []
    if lines:
        yield Record(f"{path}, line {first}", "\n".join(lines).rstrip())
