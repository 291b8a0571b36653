"""Gives a new run another run's checkpoint, and its records up to that step. No torch."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from launcher.checkpoint.holding import hold, link_checkpoint
from launcher.checkpoint.provenance import PROVENANCE_NAME, inherit_starts
from launcher.checkpoint.run_folder import read_record, run_folder_of, write_record
from launcher.errors import UserError
from launcher.files.megatron_folder import TRAIN_ON, refuse_megatron_checkpoint
from launcher.files.metrics import STEP_RECORDS
from launcher.store.manifest import (
    BASE,
    MANIFEST_NAME,
    REFERENCE,
    Manifest,
    checkpoint_folders,
    read_manifest,
)

BRANCH_NAME = "branch.json"
STEPS_LISTED = 12


def read_branch_point(checkpoint: Path) -> Manifest:
    """The manifest of exactly this checkpoint. No other ever stands in for it."""
    if (checkpoint / MANIFEST_NAME).exists():
        return read_manifest(checkpoint)
    if own := checkpoint_folders(checkpoint):
        raise UserError(f"{checkpoint} is a run. Name one of its checkpoints, such as {own[0]}")
    refuse_megatron_checkpoint(checkpoint, TRAIN_ON)
    names = [folder.name for folder in checkpoint_folders(checkpoint.parent.parent)]
    others = (
        f" That run has {', '.join(names[:STEPS_LISTED])}{', ...' * (len(names) > STEPS_LISTED)}. "
        "checkpoint.keep_every keeps steps from being pruned."
    )
    raise UserError(f"{checkpoint}: no checkpoint here.{others if names else ''}")


def is_branch_of(run_dir: Path, checkpoint: Path) -> bool:
    """Whether the run in `run_dir` began at that checkpoint, which may since have been pruned."""
    origin = (read_record(run_dir / BRANCH_NAME) or {}).get("checkpoint")
    return isinstance(origin, str) and Path(origin).resolve() == checkpoint.resolve()


def branch_step(run_dir: Path) -> int | None:
    """The step at which the run left its parent, if it is a branch."""
    return (read_record(run_dir / BRANCH_NAME) or {}).get("step")


def start_branch(run_dir: Path, checkpoint: Path, manifest: Manifest) -> None:
    """Afterwards `run_dir` resumes as any run does, and needs nothing more of its parent."""
    own = run_dir / "checkpoints"
    try:
        write_record(run_dir / BRANCH_NAME, {"checkpoint": str(checkpoint), "step": manifest.step})
        for name in STEP_RECORDS:
            _copy_lines(run_folder_of(checkpoint) / name, run_dir / name, manifest.step)
        inherit_starts(run_folder_of(checkpoint), run_dir, manifest.step)
        for role, needed in ((BASE, manifest.base), (REFERENCE, manifest.reference)):
            if needed is not None and needed.parent == checkpoint.parent / role:
                hold(needed, own / role)
        link_checkpoint(checkpoint, manifest, own / f"step_{manifest.step}")
    except OSError as error:
        raise UserError(
            f"checkpoint.branch_from: cannot bring {error.filename or checkpoint} to {run_dir}: "
            f"{error.strerror}"
        ) from error


def undo_branch(run_dir: Path) -> None:
    """Takes back `start_branch`, for a branch that was refused before its first step."""
    shutil.rmtree(run_dir / "checkpoints", ignore_errors=True)
    for name in (*STEP_RECORDS, BRANCH_NAME, PROVENANCE_NAME):
        with suppress(OSError):
            (run_dir / name).unlink()


def _copy_lines(source: Path, target: Path, last_step: int) -> None:
    target.unlink(missing_ok=True)
    if not source.is_file():
        return
    with source.open("rb") as lines, target.open("wb") as copy:
        for line in lines:
            # A crash, or a parent that is still writing, may have torn one.
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(line)["step"] > last_step:
                    break
                if line.endswith(b"\n"):
                    copy.write(line)
