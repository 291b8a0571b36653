"""A folder in a store that fsspec reaches, such as s3://bucket/runs/a."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from launcher.errors import UserError, first_line
from launcher.files.atomic import flush_to_disk


class StoreError(UserError):
    """The store did not answer, or refused. Trying again may help."""


def is_inside(name: str) -> bool:
    """Whether a name from a store stays within the local folder that it is joined to."""
    return all(part not in ("", ".", "..") for part in name.split("/")) and "\0" not in name


class RemoteFolder:
    """Names are relative to `url`. `key` is the config key that its errors name."""

    def __init__(self, url: str, key: str) -> None:
        import fsspec.config

        self.url, self.key = url, key
        protocol = url.partition("://")[0]
        # fsspec reads its FSSPEC_* variables as it is imported, which may be before `env` is set.
        settings: dict[str, Any] = {}
        fsspec.config.set_conf_env(settings)
        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        try:
            self._files, root = fsspec.url_to_fs(url, **settings.get(protocol, {}) | fresh)
        except ImportError as error:
            advice = "pip install s3fs (the s3 extra)" if protocol == "s3" else first_line(error)
            raise UserError(f"{key}: {protocol}:// needs another package: {advice}") from None
        except ValueError as error:
            raise UserError(f"{key}: {first_line(error)}") from None
        except Exception as error:
            raise self._failure(error) from error
        self._root = root.rstrip("/")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _failure(self, error: Exception) -> StoreError:
        said = f"{type(error).__name__}: {first_line(error)[:300]}"
        return StoreError(f"{self.key}: {self.url} failed ({said.rstrip('.')}).")

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has exceptions of its own.
            raise self._failure(error) from error

    def info(self, name: str) -> dict[str, Any] | None:
        with self._asking():
            try:
                return dict(self._files.info(self._path(name)))
            except FileNotFoundError:
                return None

    def files(self, folder: str = "", recursive: bool = True) -> dict[str, dict[str, Any]]:
        """fsspec's facts about each file in the folder, by its name."""
        path, start = self._path(folder), f"{self._root}/"
        with self._asking():
            try:
                if recursive:
                    # Without on_error, a store that walks its folders skips one that fails.
                    strict = {} if self._files.async_impl else {"on_error": "raise"}
                    found = self._files.find(path, detail=True, **strict).values()
                else:
                    found = self._files.ls(path, detail=True)
            except FileNotFoundError:
                return {}
        named = {each["name"].removeprefix(start): each for each in found}
        return {n: each for n, each in named.items() if each["type"] == "file" and is_inside(n)}

    def read(self, name: str) -> bytes | None:
        with self._asking():
            try:
                return bytes(self._files.cat_file(self._path(name)))
            except FileNotFoundError:
                return None

    def download(self, name: str, target: Path) -> bool:
        """`target` appears whole, or not at all. False if the store has no such file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            with self._asking():
                try:
                    self._files.get_file(self._path(name), str(partial))
                except FileNotFoundError:
                    return False
            flush_to_disk(partial)
            partial.replace(target)
            return True
        finally:
            partial.unlink(missing_ok=True)

    def upload(self, source: Path, name: str) -> None:
        with self._asking():
            self._make_folder_for(name)
            self._files.put_file(str(source), self._path(name))
            if self.url.startswith("file://"):
                flush_to_disk(Path(self._path(name)))

    def replace(self, source: Path, name: str) -> None:
        """A failure leaves the old file. Not every store's own writes promise that."""
        partial = str(PurePosixPath(name).with_name(f".{PurePosixPath(name).name}.partial"))
        self.upload(source, partial)
        with self._asking():
            self._files.mv(self._path(partial), self._path(name))

    def remove(self, name: str) -> None:
        """A file, or a folder with all in it."""
        with self._asking():
            if self._files.exists(self._path(name)):
                self._files.rm(self._path(name), recursive=True)

    def _make_folder_for(self, name: str) -> None:
        # An object store needs no folders, and s3fs would make a bucket for a mistyped name.
        if not self._files.async_impl:
            self._files.makedirs(str(PurePosixPath(self._path(name)).parent), exist_ok=True)
