"""Opens a user's files, whatever their compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from backports import zstd

from launcher.data.readers.records import MAX_ROW_CHARACTERS, TOO_LONG
from launcher.errors import UserError

CONTAINER_OF_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
# The largest window that `zstd --long` writes, as a power of two.
ZSTD_WINDOW_LOG = 31


def _open_zstd(file: IO[bytes]) -> Any:
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG})


DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"MMIDIDX": "a Megatron index. Use dataset=indexed",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def container_by_name(path: Path) -> str | None:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
    return CONTAINER_OF_SUFFIX.get(suffix)


def decompressed(file: io.BufferedReader) -> IO[bytes]:
    start = file.peek(16)
    for magic, open_compressed in DECOMPRESSORS.items():
        if re.match(magic, start):
            return open_compressed(file)
    return file


def decoded(stream: IO[bytes], path: Path, encoding: str | None) -> io.TextIOWrapper:
    """Every kind of line end becomes a newline. Bad bytes are kept, for their row to report."""
    start = stream.read(4096)
    stream.seek(0)
    for magic, what in OTHER_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{path}: this is {what}.")
    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_encoding(start, path)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _unmarked_encoding(start: bytes, path: Path) -> str:
    even, odd = start[::2].count(0), start[1::2].count(0)
    # One stray NUL does not make a short file UTF-16, unless it is half of the only character.
    if even + odd <= max(len(start) // 50, len(start) > 2):
        return "utf-8"
    if path.suffix != ".bin" and min(even, odd) <= max(even, odd) // 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    raise UserError(
        f"{path}: this is not a text file. For Megatron's .bin/.idx files use dataset=indexed."
    )


def numbered_lines(text: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    def numbered(number: int, line: str) -> tuple[int, str]:
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}.")
        # Files that were joined with cat keep their byte order marks.
        return number, line.removeprefix("\ufeff")

    # Unlike a generator, this keeps no line while its row is tokenised.
    return map(numbered, count(1), iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""))
