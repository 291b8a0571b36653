"""Finds a user's files, and opens them whatever their compression and encoding."""

import bz2
import codecs
import glob
import gzip
import io
import logging
import lzma
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher.data.readers.records import MAX_ROW_CHARACTERS, TOO_LONG
from launcher.errors import UserError, did_you_mean

logger = logging.getLogger(__name__)

CONTAINER_OF_SUFFIX = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
# What the hub and the datasets library put beside the data.
NOT_DATA = re.compile(r"(readme|license)(\..*)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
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


def find_files(entry: str, key: str, warn: bool = True) -> list[Path]:
    """The files of one entry of `dataset.path`, sorted by name."""
    matches = [entry] if os.path.exists(entry) else sorted(glob.glob(entry, recursive=True))
    if not matches:
        path = Path(entry)
        if os.path.exists(f"{entry}.idx") or glob.glob(f"{glob.escape(entry)}_*_document.idx"):
            raise UserError(
                f"{key}: {entry} is the prefix of .bin/.idx files. Use dataset=indexed."
            )
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise UserError(f"{key}: found no file at {entry}.{did_you_mean(path.name, beside)}")
    files: list[Path] = []
    unknown: set[Path] = set()
    for match in map(Path, matches):
        if match.is_dir():
            inside = sorted(file for file in match.rglob("*") if _may_be_data(file, match))
            files += filter(container_by_name, inside)
            unknown.update(file for file in inside if not container_by_name(file))
        elif match.is_file():
            files.append(match)
        else:
            raise UserError(f"{key}: {match} is not a regular file, which is needed to read twice.")
    if not files:
        raise UserError(f"{key}: {entry} holds no {', '.join(CONTAINER_OF_SUFFIX)} file.")
    if warn and (left_out := unknown.difference(files)):
        logger.warning(
            "%s: %s left out of %s, with no known suffix. First: %s. "
            "A glob reads files of any name.",
            key,
            f"{len(left_out):,} file{'s' * (len(left_out) > 1)}",
            entry,
            min(left_out),
        )
    return list(dict.fromkeys(files))


def _may_be_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return not (hidden or NOT_DATA.fullmatch(file.name) or file.is_dir())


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
    if even + odd <= len(start) // 50:
        return "utf-8"
    if path.suffix != ".bin" and min(even, odd) <= max(even, odd) // 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    raise UserError(
        f"{path}: this is not a text file. For Megatron's .bin/.idx files use dataset=indexed."
    )


def numbered_lines(text: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LONG}.")
        # Files that were joined with cat keep their byte order marks.
        yield number, line.removeprefix("\ufeff")
