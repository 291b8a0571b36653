"""Folders of derived files, named by what they were made from, and whole or absent."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from launcher.errors import UserError
from launcher.files.atomic import checksum, flush_to_disk, write_atomically
from launcher.files.rows import user_cache

logger = logging.getLogger(__name__)

# Raise this when the same input would give other files.
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
# A smaller file is hashed again each time, which takes milliseconds.
REMEMBER_ABOVE_BYTES = 64 << 20
# A file this fresh could change again within one tick of its file system's clock.
SETTLED_AFTER_SECONDS = 2.0

Facts = dict[str, Any]


class UnwritableCacheError(UserError):
    """The cache's folder cannot be made or filled on this machine."""


class NotCachedError(Exception):
    """Within `looking_only`, something would have had to be built, or a large file hashed."""


_is_looking_only = ContextVar("is_looking_only", default=False)


@contextmanager
def looking_only() -> Iterator[None]:
    """Within it, every cache answers at once or raises NotCachedError."""
    token = _is_looking_only.set(True)
    try:
        yield
    finally:
        _is_looking_only.reset(token)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    checksums: dict[str, str]
    facts: Facts


class Cache:
    def __init__(self, folder: str | None, may_build: bool = True) -> None:
        self.root = Path(folder) if folder else user_cache() / "data"
        self.may_build = may_build

    def file_digest(self, path: Path) -> str:
        """The checksum of the content. A large file is read again only after it was touched."""
        try:
            status = path.stat()
            if status.st_size < REMEMBER_ABOVE_BYTES:
                return checksum(path)
            # Unlike the modification time, the change time cannot be set back.
            stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_ctime_ns]
            note = self.root / "digests" / digest([FORMAT_VERSION, status.st_mtime_ns, *stamp])
            with suppress(OSError, ValueError):
                return str(json.loads(note.read_bytes()))
            if _is_looking_only.get():
                raise NotCachedError(path)
            settled = time.time() - status.st_ctime > SETTLED_AFTER_SECONDS
            value = checksum(path)
        except OSError as error:
            raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
        if settled:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(note, json.dumps(value))
        return value

    def entry(self, kind: str, key: Any, write: Callable[[Path], Facts]) -> CacheEntry:
        """The folder for `key`. If it is absent or damaged, `write` fills a new one."""
        folder = self.root / f"{kind}-{digest([FORMAT_VERSION, key])}"
        if found := self._read(folder):
            return found
        if _is_looking_only.get():
            raise NotCachedError(folder)
        if not self.may_build:
            raise UserError(
                f"The data cache {folder} is missing or damaged on this node. If the nodes do not "
                "share dataset.cache_dir, set dataset.no_shared_storage=true."
            )
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock"))
            try:
                lock.acquire(timeout=1)
            except Timeout:
                logger.info("Waiting for another run that is preparing the same data.")
                lock.acquire()
            try:
                return self._read(folder) or self._build(folder, write)
            finally:
                lock.release()
        except OSError as error:
            raise UnwritableCacheError(
                f"dataset.cache_dir: cannot write in {self.root}: {error.strerror or error}."
            ) from None

    def _read(self, folder: Path) -> CacheEntry | None:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            checksums, facts = manifest["checksums"], manifest["facts"]
            whole = manifest["digest"] == digest([checksums, facts]) and all(
                self.file_digest(folder / name) == value for name, value in checksums.items()
            )
        except (OSError, ValueError, KeyError, TypeError, UserError):
            return None
        return CacheEntry(folder, checksums, facts) if whole else None

    def _build(self, folder: Path, write: Callable[[Path], Facts]) -> CacheEntry:
        if folder.exists():
            logger.warning("The cache %s is damaged, so it is built again.", folder)
            shutil.rmtree(folder)
        # We hold the lock, so anything under this name was left by a killed run.
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            facts = json.loads(json.dumps(write(partial)))
            checksums = {}
            for path in sorted(partial.rglob("*")):
                flush_to_disk(path)
                if path.is_file():
                    checksums[str(path.relative_to(partial))] = checksum(path)
            manifest = {
                "format_version": FORMAT_VERSION,
                "checksums": checksums,
                "facts": facts,
                "digest": digest([checksums, facts]),
            }
            write_atomically(partial / MANIFEST, json.dumps(manifest, indent=1))
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return CacheEntry(folder, checksums, facts)
