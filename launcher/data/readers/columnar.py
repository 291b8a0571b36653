"""Parquet, and Arrow as a stream or as a file."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from launcher.data.readers.json_files import is_too_deep, parse_json
from launcher.data.readers.opening import BLOCK_BYTES
from launcher.data.readers.records import (
    MAX_ROW_CHARACTERS,
    NOT_LOADED,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Record,
    Records,
)
from launcher.errors import UserError
from launcher.options.dataset import DatasetOptions

BATCH_ROWS = 256
ARROW_FILE_START = b"ARROW1\0\0"
STARTS = {b"PAR1\x15": "parquet", ARROW_FILE_START: "arrow", b"\xff\xff\xff\xff": "arrow"}
# The end of one file and the start of the next. Its library would read only one of them.
JOINTS = (b"PAR1PAR1\x15", b"ARROW1" + ARROW_FILE_START)

# Picks the columns to load from those that a file has.
Choice = Callable[[list[str]], list[str]]


def columnar_container(stream: IO[bytes]) -> str | None:
    """What the first bytes show."""
    start = stream.read(8)
    stream.seek(0)
    return next((name for magic, name in STARTS.items() if start.startswith(magic)), None)


def read_columnar(
    container: str,
    file: IO[bytes],
    path: Path,
    wanted: Callable[[str], bool],
    options: DatasetOptions,
) -> Records:
    import pyarrow

    others: dict[str, Any] = {}

    def choose(names: list[str]) -> list[str]:
        others.update({name: NOT_LOADED for name in names if not wanted(name)})
        repeated = [name for name, count in Counter(names).items() if count > 1]
        for name in filter(wanted, repeated):
            raise UserError(f"{path}: there are two columns named {name}.")
        # When none is wanted, the others are read, so that the error can list them.
        return list(filter(wanted, names)) or [name for name in names if name not in repeated]

    def batches() -> Iterator[Any]:
        if container == "parquet":
            from pyarrow.parquet import ParquetFile

            table = ParquetFile(file)
            yield from table.iter_batches(BATCH_ROWS, columns=choose(table.schema_arrow.names))
            return
        is_stream = file.read(len(ARROW_FILE_START)) != ARROW_FILE_START
        file.seek(0)
        yield from _arrow_batches(file, choose, is_stream)
        # Streams that were joined with cat. Anything else after the end is an error.
        while is_stream and options.is_read_as_now and file.read(1):
            file.seek(file.tell() - 1)
            others.clear()
            try:
                yield from _arrow_batches(file, choose, is_stream=True)
            except (pyarrow.ArrowException, OSError) as error:
                problem = f"what follows the end of its Arrow stream cannot be read: {error}"
                raise UserError(f"{path}: {problem}") from None

    if options.is_read_as_now and _holds_a_joint(file):
        raise UserError(f"{path}: this is several files in one. Put them in a folder instead.")
    try:
        for number, row in enumerate(_rows(batches()), start=1):
            yield Record(f"{path}, row {number}", row if isinstance(row, BadRow) else others | row)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path}: cannot be read as {container.title()}: {error}") from None


def _holds_a_joint(file: IO[bytes]) -> bool:
    tail = b""
    for block in iter(partial(file.read, BLOCK_BYTES), b""):
        window = tail + block
        if any(joint in window for joint in JOINTS):
            return True
        tail = window[-max(map(len, JOINTS)) :]
    file.seek(0)
    return False


def _arrow_batches(file: IO[bytes], choose: Choice, is_stream: bool) -> Iterator[Any]:
    import pyarrow.ipc

    if is_stream:
        batches = reader = pyarrow.ipc.open_stream(file)
    else:
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    columns = choose(reader.schema.names)
    for whole in batches:
        batch = whole.select(columns)
        # The format is used as it lies, so a damaged offset would point outside the file.
        batch.validate(full=True)
        for start in range(0, batch.num_rows, BATCH_ROWS):
            yield batch.slice(start, BATCH_ROWS)


def _rows(batches: Iterable[Any]) -> Iterator[dict[str, Any] | BadRow]:
    for batch in batches:
        may_be_too_long = batch.nbytes > MAX_ROW_CHARACTERS
        with_json = {field.name: field.type for field in batch.schema if _has_json(field.type)}
        for place, row in enumerate(batch.to_pylist()):
            try:
                if may_be_too_long and batch.slice(place, 1).nbytes > MAX_ROW_CHARACTERS:
                    raise BadRow(TOO_LONG)
                if is_too_deep(row):
                    raise BadRow(TOO_DEEP)
                row = {key: _without_nulls(value) for key, value in row.items()}
                row |= {key: _parsed(row[key], kind, key) for key, kind in with_json.items()}
            except BadRow as problem:
                row = problem
            yield row


def _without_nulls(value: Any) -> Any:
    # Every row has the keys of all rows, such as the arguments of other tools.
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _has_json(kind: Any) -> bool:
    return "extension<arrow.json>" in str(kind)


def _parsed(value: Any, kind: Any, column: str) -> Any:
    """The datasets library stores values of mixed types as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value, column)
    if isinstance(value, dict):
        return {key: _parsed(item, kind.field(key).type, column) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_parsed(item, kind.value_type, column) for item in value]
    return value
