"""A teacher's log-probabilities, kept in the data cache and found by the content of a row.

A shard has a record for each trained token of some rows, then its index as JSON, then the index's
length. It is named by its checksum, and is never changed.
"""

import json
import logging
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from launcher.data.batches.collate import IGNORED
from launcher.data.storage.cache import Cache, digest
from launcher.errors import UserError
from launcher.files.atomic import flush_to_disk

# Raise this when the layout changes, or when the same key would give other values.
FORMAT_VERSION = 1
LENGTH_BYTES = 8
# A shard is written for about a minute, so a partial one of this age was left by a killed run.
ABANDONED_AFTER_SECONDS = 24 * 3600
# All that the teacher sees of a row, and which of its positions are trained.
ROW_FIELDS = ("input_ids", "labels", "position_ids", "segment_ids")

logger = logging.getLogger(__name__)


class KeyedRow(NamedTuple):
    key: str
    trained_tokens: int


class FirstRecord(NamedTuple):
    shard: Path
    record_type: np.dtype
    number: int


def rows_of(batch: Mapping[str, Any]) -> list[KeyedRow]:
    """A row has the same key in any batch, however that is padded."""
    fields = [np.asarray(batch[name]) for name in ROW_FIELDS if name in batch]
    counts = (np.asarray(batch["labels"]) != IGNORED).sum(axis=1).tolist()
    rows = []
    for number, length in enumerate(batch["lengths"].tolist()):
        content = np.stack([field[number, :length] for field in fields]).astype("<i8")
        rows.append(
            KeyedRow(xxhash.xxh3_128_hexdigest(content.tobytes(), seed=length), counts[number])
        )
    return rows


def _record_type(ids: int, log_probabilities: int) -> np.dtype:
    return np.dtype([("ids", "<i4", (ids,)), ("log_probabilities", "<f4", (log_probabilities,))])


class TeacherStore:
    """`key` is all that the values depend on, beside the row."""

    def __init__(self, cache: Cache, key: Any) -> None:
        self.cache = cache
        self.folder = cache.root / f"teacher-{digest([FORMAT_VERSION, key])}"
        self.places: dict[str, FirstRecord] = {}

    def remove_damaged(self) -> None:
        for shard in self.folder.glob("*.bin"):
            if self.cache.file_digest(shard) != shard.stem:
                logger.warning("The cache %s is damaged, so it is computed again.", shard)
                try:
                    shard.unlink(missing_ok=True)
                except OSError as error:
                    raise self.unwritable(error) from None
        for partial in self.folder.glob("*.partial"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    partial.unlink()

    def read_index(self, new_shards: Iterable[str] = ()) -> None:
        """A listing on a network's file system may not show the `new_shards` yet."""
        shards = {*self.folder.glob("*.bin"), *(self.folder / name for name in new_shards)}
        self.places = {}
        try:
            # The oldest values win, as another run may need their last bit to resume exactly.
            for shard in sorted(shards, key=lambda each: (each.stat().st_mtime_ns, each.name)):
                with shard.open("rb") as file:
                    file.seek(-LENGTH_BYTES, 2)
                    length = int.from_bytes(file.read(), "little")
                    file.seek(-LENGTH_BYTES - length, 2)
                    index = json.loads(file.read(length))
                record_type = _record_type(*index["widths"])
                for key, first in index["rows"].items():
                    self.places.setdefault(key, FirstRecord(shard, record_type, first))
        except OSError as error:
            raise UserError(
                f"dataset.cache_dir: cannot read {error.filename}: {error.strerror}. If the nodes "
                "do not share that folder, set dataset.no_shared_storage=true."
            ) from None

    def records(self, row: KeyedRow) -> np.ndarray:
        """Mapped, so that only those which are in use take memory."""
        try:
            shard, record_type, first = self.places[row.key]
            start = first * record_type.itemsize
            return np.memmap(shard, record_type, "r", start, (row.trained_tokens,))
        except (KeyError, OSError, ValueError):
            raise UserError(
                f"dataset.cache_dir: the teacher's log-probabilities are no longer in "
                f"{self.folder}. A resume computes them again."
            ) from None

    def unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"dataset.cache_dir: cannot write in {self.folder}: {error.strerror or error}."
        )


class BatchRecords:
    """Those of a batch's trained tokens, numbered row after row."""

    def __init__(self, store: TeacherStore, batch: Mapping[str, Any]) -> None:
        self.rows = [store.records(row) for row in rows_of(batch) if row.trained_tokens]
        self.starts = np.cumsum([0, *map(len, self.rows)])

    def take(self, numbers: np.ndarray) -> np.ndarray:
        taken = np.empty(len(numbers), self.rows[0].dtype)
        owners = np.searchsorted(self.starts, numbers, side="right") - 1
        for row in np.unique(owners):
            taken[owners == row] = self.rows[row][numbers[owners == row] - self.starts[row]]
        return taken


class ShardWriter:
    """A shard appears whole, or not at all. Its methods raise OSError."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.partial = folder / f"{uuid.uuid4().hex}.partial"
        self.file, self.checksum = self.partial.open("wb"), xxhash.xxh3_128()
        self.first_records: dict[str, int] = {}
        self.count, self.widths = 0, (0, 0)

    def announce(self, rows: Sequence[KeyedRow]) -> None:
        """The rows whose records come next."""
        for row in rows:
            self.first_records[row.key] = self.count
            self.count += row.trained_tokens

    def append(self, ids: np.ndarray, log_probabilities: np.ndarray) -> None:
        self.widths = ids.shape[1], log_probabilities.shape[1]
        records = np.empty(len(ids), _record_type(*self.widths))
        records["ids"], records["log_probabilities"] = ids, log_probabilities
        self.write(records.tobytes())

    def write(self, content: bytes) -> None:
        self.file.write(content)
        self.checksum.update(content)

    def write_index(self) -> None:
        index = json.dumps({"widths": self.widths, "rows": self.first_records}).encode()
        self.write(index + len(index).to_bytes(LENGTH_BYTES, "little"))

    def finish(self) -> Path:
        self.file.close()
        flush_to_disk(self.partial)
        return self.partial.replace(self.partial.with_name(f"{self.checksum.hexdigest()}.bin"))

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        self.partial.unlink(missing_ok=True)
