"""Data in a store that fsspec reaches: listing its files, and keeping them in the cache."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from launcher.data.storage.cache import Cache, UnwritableCacheError, digest
from launcher.data.storage.indexed import TEXT_SUFFIX, bare_prefix
from launcher.data.storage.prepared_vocabulary import SUFFIX as VOCABULARY_SUFFIX
from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.files.remote import RemoteFolder, StoreError
from launcher.options.store_url import is_store_url

# What tells two versions of a file apart, in the words of each store's client. The first counts.
VERSION_FACTS = (
    *("ETag", "etag", "generation", "mtime"),
    *("last_modified", "Last-Modified", "LastModified", "Content-MD5"),
)
# One command opens its data several times, and asks the store only once.
REMEMBER_SECONDS = 30
COLUMN = r"_packed_\w+_document"

# Each file's size and version, by its name.
Versions = dict[str, list[Any]]

# For each note of a listing: when the store was asked for it.
asked_at: dict[Path, float] = {}
log = logging.getLogger(__name__)


class RemoteData:
    """Names are relative to the bucket. Without `may_fetch`, the store is never contacted."""

    def __init__(self, url: str, key: str, cache_dir: str | None, may_fetch: bool) -> None:
        self.url, self.key, self.may_fetch = url, key, may_fetch
        protocol, _, path = url.partition("://")
        bucket, _, inside = path.lstrip("/").partition("/")
        self.inside = inside.strip("/")
        self._bucket_url = f"{protocol}://{'/' * path.startswith('/')}{bucket}"
        self._notes = Cache(cache_dir).root / "remote" / "notes"
        self.root = self._notes.parent / protocol / bucket
        self._versions: Versions = {}

    @cached_property
    def _store(self) -> RemoteFolder:
        return RemoteFolder(self._bucket_url, self.key)

    def names_at(self, path: str) -> list[str]:
        """That file, or all files under that folder."""

        def ask() -> dict[str, dict[str, Any]]:
            facts = self._store.info(path) if path or self.url.startswith("http") else None
            if facts and facts.get("mimetype") == "text/html":
                raise UserError(f"{self.key}: {self.url} is a web page. Give a file's own address.")
            return {path: facts} if facts and facts["type"] == "file" else self._store.files(path)

        return self._listed(["at", path], ask)

    def names_in(self, folder: str) -> list[str]:
        """Without those in folders below it."""
        return self._listed(["in", folder], lambda: self._store.files(folder, recursive=False))

    def _listed(self, question: list[str], ask: Callable[[], dict[str, Any]]) -> list[str]:
        note, versions = self._notes / digest([self._bucket_url, question]), None
        with suppress(OSError, ValueError):
            versions = dict(json.loads(note.read_bytes()))
        is_fresh = time.time() - asked_at.get(note, 0) < REMEMBER_SECONDS
        if self.may_fetch and not (versions and is_fresh):
            try:
                versions = {name: _version(facts) for name, facts in ask().items()}
                self._write_note(note, versions)
            except StoreError as error:
                if not versions:
                    raise
                log.warning("%s The cached files of %s are read.", error, self.url)
            asked_at[note] = time.time()
        if versions is None:
            raise self._not_cached()
        self._versions |= versions
        return list(versions)

    def fetch(self, names: Sequence[str]) -> None:
        if not (missing := [name for name in names if not self._is_cached(name)]):
            return
        if not self.may_fetch:
            raise self._not_cached()
        gigabytes = sum(self._versions[name][0] or 0 for name in missing) / 1e9
        log.info("Fetching %d file(s) of %s (%.2f GB).", len(missing), self.url, gigabytes)
        for name in missing:
            try:
                # Runs that start together share one download.
                with FileLock(self._note_of(name).with_suffix(".lock")):
                    if not self._is_cached(name):
                        self._download(name)
            except OSError as error:
                raise self._unwritable(error) from None

    def _download(self, name: str) -> None:
        self._note_of(name).unlink(missing_ok=True)
        has_arrived = self._store.download(name, self.root / name)
        size = self._versions[name][0]
        if not has_arrived or size not in (None, (self.root / name).stat().st_size):
            raise UserError(
                f"{self.key}: {self._bucket_url}/{name} changed while it was fetched. Run again "
                "once it is fully written."
            )
        self._write_note(self._note_of(name), self._stamp(name))

    def _is_cached(self, name: str) -> bool:
        with suppress(OSError, ValueError):
            return bool(json.loads(self._note_of(name).read_bytes()) == self._stamp(name))
        return False

    def _stamp(self, name: str) -> list[Any]:
        status = (self.root / name).stat()
        return [*self._versions[name], status.st_size, status.st_mtime_ns]

    def _note_of(self, name: str) -> Path:
        return self._notes / digest([self._bucket_url, name])

    def _write_note(self, note: Path, content: Any) -> None:
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, json.dumps(content))
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> UnwritableCacheError:
        reason = error.strerror or error
        return UnwritableCacheError(f"dataset.cache_dir: cannot write in {self.root}: {reason}.")

    def _not_cached(self) -> UserError:
        return UserError(
            f"{self.key}: {self.url} is not in the cache on this node. If the nodes do not share "
            "dataset.cache_dir, set dataset.no_shared_storage=true."
        )


def _version(facts: dict[str, Any]) -> list[Any]:
    return [facts["size"], next((str(facts[n]) for n in VERSION_FACTS if facts.get(n)), None)]


def local_indexed_entry(entry: str, cache_dir: str | None, may_fetch: bool = True) -> str:
    """The entry of dataset=indexed on this machine. One in a store has its files fetched."""
    if not is_store_url(entry):
        return entry
    data = RemoteData(entry, "dataset.path", cache_dir, may_fetch)
    stem = re.escape(re.sub(f"{COLUMN}$", "", bare_prefix(data.inside)))
    endings = rf"(\.bin|\.idx|{re.escape(VOCABULARY_SUFFIX)})"
    is_wanted = re.compile(f"{stem}({TEXT_SUFFIX}|{COLUMN})?{endings}").fullmatch
    folder = os.path.dirname(data.inside)
    if not (names := list(filter(is_wanted, data.names_in(folder)))):
        raise UserError(f"dataset.path: found no {entry}.bin and .idx.")
    data.fetch(names)
    # The readers look at the disk, and must not find what the store no longer has.
    for path in (data.root / folder).iterdir():
        if is_wanted(name := str(path.relative_to(data.root))) and name not in names:
            path.unlink(missing_ok=True)
    return str(data.root / data.inside)
