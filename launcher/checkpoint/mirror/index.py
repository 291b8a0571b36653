"""mirror.json: which checkpoints are whole in the mirror. It is written after their files.

The run's folder keeps the last one that it wrote or read. Each has a new random revision, so a
run can tell whether any other process has written to the mirror since.
"""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import xxhash
from pydantic import BaseModel, Field, ValidationError, model_validator

from launcher.errors import UserError
from launcher.files.atomic import write_atomically
from launcher.files.remote import RemoteFolder, StoreError, is_inside
from launcher.store.manifest import Manifest, step_in_name

FORMAT_VERSION = 1
INDEX_NAME = "mirror.json"
KEY = "checkpoint.mirror"

# Why a checkpoint was saved, which decides when it is pruned.
SaveReason = Literal["step", "temporary", "keep_every"]


def new_id() -> str:
    return uuid.uuid4().hex


def content_digest(manifest: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest.files, sort_keys=True).encode())


def own_step(name: str) -> int:
    """N for checkpoints/step_N, and 0 for a held checkpoint, such as checkpoints/base/step_N."""
    return (step_in_name(Path(name)) or 0) if name.count("/") == 1 else 0


class MirroredCheckpoint(BaseModel):
    digest: str
    reason: SaveReason = "step"
    # The folder that it knows as the run's best.
    best: str | None = None


class MirrorIndex(BaseModel):
    """Names are relative to the run's folder."""

    format_version: int = FORMAT_VERSION
    url: str
    run: str = Field(default_factory=new_id)
    revision: str | None = None
    # In the run's folder only: that of a write whose answer may have been lost.
    next_revision: str | None = None
    checkpoints: dict[str, MirroredCheckpoint] = {}
    # The other files, with their checksums.
    records: dict[str, str] = {}

    @model_validator(mode="after")
    def _names_stay_inside(self) -> Self:
        is_checkpoint = (n.startswith("checkpoints/") for n in self.checkpoints)
        if not all(map(is_inside, [*self.checkpoints, *self.records])) or not all(is_checkpoint):
            raise ValueError("a name leads out of the run's folder")
        return self

    @property
    def own_checkpoints(self) -> list[str]:
        """Newest first."""
        return sorted(filter(own_step, self.checkpoints), key=own_step, reverse=True)

    @property
    def newest_step(self) -> int:
        return max(map(own_step, self.checkpoints), default=0)

    def has(self, name: str, manifest: Manifest) -> bool:
        copy = self.checkpoints.get(name)
        return copy is not None and copy.digest == content_digest(manifest)

    def has_written(self, remote: "MirrorIndex") -> bool:
        return remote.revision in (self.revision, self.next_revision)

    def keep_in(self, run_dir: Path) -> None:
        write_atomically(run_dir / INDEX_NAME, self.model_dump_json(indent=1))


def local_index_version(run_dir: Path) -> tuple[int, int] | None:
    """It changes with each write, and is quicker to get than the index."""
    with suppress(OSError):
        status = (run_dir / INDEX_NAME).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def local_index(run_dir: Path) -> MirrorIndex | None:
    """Without one no checkpoint counts as copied, so a damaged one does no harm."""
    with suppress(OSError, ValidationError):
        return MirrorIndex.model_validate_json((run_dir / INDEX_NAME).read_bytes())
    return None


def remote_index(store: RemoteFolder) -> MirrorIndex | None:
    """None for a place that is free. One with other files is refused, as we would delete there."""
    if (text := store.read(INDEX_NAME)) is None:
        parent = Path(store.url.removeprefix("file://")).parent
        if store.url.startswith("file://") and not parent.is_dir():
            raise StoreError(f"{KEY}: there is no folder {parent}. Mount or make it.")
        if names := [name for name in store.files() if not Path(name).name.startswith(".")]:
            raise UserError(
                f"{KEY}: {store.url} is not a run's mirror, and holds other files, such as "
                f"{min(names)}. Give each run a folder of its own"
            )
        return None
    try:
        if json.loads(text)["format_version"] > FORMAT_VERSION:
            raise UserError(f"{KEY}: {store.url} has a newer format. Upgrade the launcher.")
        index = MirrorIndex.model_validate_json(text)
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{KEY}: {store.url}/{INDEX_NAME} is damaged. The files beside it are a run's folder, "
            "which you can download. Then give another mirror"
        ) from None
    return index.model_copy(update={"url": store.url})
