"""A checkpoint's manifest, and finding a run's checkpoints. No torch."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from launcher.errors import UserError
from launcher.files.atomic import checksum, write_atomically
from launcher.files.megatron_folder import refuse_megatron_checkpoint
from launcher.hiding import with_hidden_variables

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"
# Outside `checkpoints`, so that it tells when that folder has been lost.
SAVED_NAME = "saved.json"
# The folders beside a run's checkpoints, with those of other runs that it cannot do without.
BASE, REFERENCE = "base", "reference"
# The link to the best of them.
BEST = "best"
# Where each choice of weights is stored.
WEIGHT_SECTIONS = {"raw": "model", "ema": "ema_model"}

log = logging.getLogger(__name__)


class DamagedCheckpointError(UserError):
    """A checkpoint's files are missing or differ from its manifest."""


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents, with the config and progress of its run."""

    step: int
    total_steps: int
    config: dict[str, Any]
    # The loop's own numbers: update count, loss scale, data position and fingerprint.
    progress: dict[str, Any]
    # Full shapes by key: "model/NAME", "ema_model/NAME", "optimizer/STATE_KEY/NAME".
    shapes: dict[str, list[int]]
    # File name to {"bytes": ..., "xxh3_128": ...}.
    files: dict[str, dict[str, Any]]
    # Where it was read from. It is not stored.
    folder: Path | None = field(default=None, compare=False)

    @property
    def base(self) -> Path | None:
        """The checkpoint that the run's first weights came from, if they came from one."""
        return self._held(BASE, self.config["checkpoint"]["init_from"])

    @property
    def reference(self) -> Path | None:
        """The checkpoint that the key of the objective's frozen model led to, if it led to one."""
        record = self.progress.get("reference") or {}
        # Earlier records do not say whether it was named, and all of them are DPO's.
        of_dpo = (self.config["finetune"].get("preference") or {}).get("reference")
        return self._held(REFERENCE, record.get("named", of_dpo) and record.get("checkpoint"))

    def _held(self, role: str, original: str | None) -> Path | None:
        """The run's own hold on another run's checkpoint, or else where that was at first."""
        if original is None:
            return None
        own = self.folder and self.folder.parent / role / Path(original).name
        return own if own and own.is_dir() else Path(original)

    def began_with(self, first_weights: str) -> bool:
        """Whether that path was the run's `checkpoint.init_from`, or else its `model.path`."""
        began = Path(self.config["checkpoint"]["init_from"] or self.config["model"]["path"] or "")
        return Path(os.path.abspath(first_weights)) in (
            began,
            began.parent / BEST,
            began.parent.parent,
        )

    def names(self, section: str) -> list[str]:
        """Parameter names stored under "model", "ema_model" or "optimizer/STATE_KEY"."""
        prefix = f"{section}/"
        return [key.removeprefix(prefix) for key in self.shapes if key.startswith(prefix)]

    def section_of(self, weights: str, key: str, folder: Path) -> str:
        """Where the "raw" or "ema" weights are. `key` is the one by which the user chose them."""
        if not self.names(WEIGHT_SECTIONS[weights]):
            raise UserError(
                f"{key}: {folder} has no EMA weights. It was trained with "
                f"optimizer={self.config['optimizer']['name']}. To keep an EMA, train with "
                "fused_ema_adamw in place of adamw, or give another optimizer an "
                "optimizer.ema_decay."
            )
        return WEIGHT_SECTIONS[weights]


def _digest(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = asdict(manifest) | {"config": with_hidden_variables(manifest.config)}
    del fields["folder"]
    document = {"format_version": FORMAT_VERSION, "xxh3_128": _digest(fields), **fields}
    write_atomically(folder / MANIFEST_NAME, json.dumps(document))


def read_manifest(folder: Path) -> Manifest:
    """The folder's manifest, checked against its own checksum and format version."""
    try:
        fields = dict(json.loads((folder / MANIFEST_NAME).read_bytes()))
        version, digest = int(fields.pop("format_version")), fields.pop("xxh3_128")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{folder}: {MANIFEST_NAME} is missing or cut") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder}: checkpoint format {version} is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade the launcher."
        )
    if digest != _digest(fields):
        raise DamagedCheckpointError(f"{folder}: {MANIFEST_NAME} does not match its checksum")
    return Manifest(**fields, folder=folder)


def verify_files(folder: Path, manifest: Manifest, names: Iterable[str] | None = None) -> None:
    """Check the named files, or all of them, against the manifest."""
    for name in manifest.files if names is None else names:
        path, expected = folder / name, manifest.files[name]
        if not path.is_file() or path.stat().st_size != expected["bytes"]:
            raise DamagedCheckpointError(f"{folder}: {name} is missing or cut")
        if checksum(path) != expected["xxh3_128"]:
            raise DamagedCheckpointError(f"{folder}: {name} does not match its checksum")


def step_in_name(folder: Path) -> int | None:
    """N for a folder that is named step_N."""
    match = re.fullmatch(r"step_(\d{1,18})", folder.name)
    return int(match[1]) if match else None


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """The run's published checkpoints, newest first."""
    folders = (run_dir / "checkpoints").glob("step_*")
    published = [folder for folder in folders if step_in_name(folder) is not None]
    return sorted(published, key=lambda folder: -(step_in_name(folder) or 0))


def holds_run_weights(path: Path) -> bool:
    """Whether it is a checkpoint or a run with one, and so no Hugging Face model."""
    return (path / MANIFEST_NAME).exists() or bool(checkpoint_folders(path))


def note_saved_step(run_dir: Path, step: int) -> None:
    write_atomically(run_dir / SAVED_NAME, json.dumps({"format_version": 1, "step": step}))


def last_saved_step(run_dir: Path) -> int:
    """That of the newest checkpoint that the run should have. 0 if it has saved none."""
    for name in (SAVED_NAME, "summary.json"):
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads((run_dir / name).read_bytes())
            if record.get("status") != "failed":
                return int(record["step"])
    return 0


def behind_link(path: Path) -> Path:
    """The step that checkpoints/best stands for now, because the link may move."""
    is_ours = path.parts[-2:] == ("checkpoints", BEST) and path.is_symlink()
    return path.parent / path.readlink() if is_ours else path


def named_checkpoint(path: Path) -> Path:
    """The checkpoint at `path`, or the last one of the run there. No older one stands in."""
    if ((path := behind_link(path)) / MANIFEST_NAME).exists():
        return path
    if path.name == BEST and checkpoint_folders(path.parent.parent):
        raise UserError(
            f"{path}: that run has kept no best checkpoint. A run keeps one only with validation "
            "data and checkpoint.keep_best=true"
        )
    folders, saved_step = checkpoint_folders(path), last_saved_step(path)
    if saved_step > (step_in_name(folders[0]) or 0 if folders else 0):
        missing = path / "checkpoints" / f"step_{saved_step}"
        raise UserError(f"{missing} is the run's last checkpoint, and is gone.{_name_one(folders)}")
    if not folders:
        refuse_megatron_checkpoint(path)
        raise UserError(f"{path}: {'no checkpoint here' if path.is_dir() else 'no such folder'}")
    return folders[0]


def _name_one(older: Sequence[Path]) -> str:
    return f" To take older weights, name them: {older[0]}" if older else ""


def refusal_of_damaged(folder: Path, damage: DamagedCheckpointError) -> DamagedCheckpointError:
    step = step_in_name(folder) or 0
    others = checkpoint_folders(folder.parent.parent)
    older = [each for each in others if (step_in_name(each) or 0) < step]
    return DamagedCheckpointError(f"damaged checkpoint {damage}.{_name_one(older)}")


def first_whole(
    folders: Sequence[Path], check: Callable[[Path], Manifest], warns: bool = True
) -> tuple[Path, Manifest]:
    """The first folder for which `check` raises no DamagedCheckpointError."""
    damage = []
    for folder in folders:
        try:
            manifest = check(folder)
        except DamagedCheckpointError as error:
            damage.append(str(error))
            continue
        for message in damage if warns else ():
            log.warning("Damaged checkpoint %s. Using %s.", message, folder.name)
        return folder, manifest
    advice = "Restore one, or use another run_dir to start again."
    raise DamagedCheckpointError("\n".join(["every checkpoint is damaged:", *damage, advice]))


def _checked_manifest(folder: Path, verify: bool) -> Manifest:
    manifest = read_manifest(folder)
    verify_files(folder, manifest, None if verify else ())
    return manifest


def find_checkpoint(path: Path, verify: bool = True) -> tuple[Path, Manifest]:
    """The checkpoint at `path`, or the last one of the run at `path`.

    With `verify` off only the manifest is checked, which is quick.
    """
    folder = named_checkpoint(path)
    try:
        return folder, _checked_manifest(folder, verify)
    except DamagedCheckpointError as damage:
        raise refusal_of_damaged(folder, damage) from None


def resumed_manifest(run_dir: Path, verify: bool = False) -> Manifest:
    """Of the run's newest whole checkpoint. A resume trains the steps after it again."""
    check = partial(_checked_manifest, verify=verify)
    return first_whole(checkpoint_folders(run_dir), check, warns=verify)[1]
