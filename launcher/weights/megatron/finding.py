"""Which iteration a folder stands for, and in which format it is."""

import re
from pathlib import Path

from launcher.errors import UserError
from launcher.files.megatron_folder import METADATA_NAME, RANK_FILE_NAME, TRACKER_NAME
from launcher.weights.megatron.archive import regular_size
from launcher.weights.megatron.legacy import LegacyCheckpoint
from launcher.weights.megatron.pickles import blaming
from launcher.weights.megatron.saved import MegatronCheckpoint
from launcher.weights.megatron.torch_dist import DistributedCheckpoint


def open_megatron_checkpoint(folder: Path) -> MegatronCheckpoint:
    """`folder` is that of --save, or one iteration's."""
    if (folder / TRACKER_NAME).exists():
        folder = _latest_iteration(folder)
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder.")
    if any(folder.glob(f"mp_rank_*/{RANK_FILE_NAME}")):
        return LegacyCheckpoint(folder)
    if (folder / METADATA_NAME).exists() or any(folder.glob("*.distcp")):
        return DistributedCheckpoint(folder)
    if iterations := sorted(folder.glob("iter_*")):
        raise UserError(f"{folder} has no {TRACKER_NAME}. Name an iteration: {iterations[-1]}")
    raise UserError(f"{folder} is no Megatron checkpoint in the torch or torch_dist format.")


def _latest_iteration(folder: Path) -> Path:
    with blaming(tracker := folder / TRACKER_NAME):
        text = tracker.read_text("utf-8-sig").strip() if regular_size(tracker) < 100 else ""
    if text == "release":
        return folder / text
    if not re.fullmatch(r"[0-9]+", text):
        raise UserError(f"{tracker} holds neither an iteration's number nor `release`.")
    return folder / f"iter_{int(text):07}"
