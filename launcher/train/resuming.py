"""Finding the checkpoint to go on from, and loading the optimizer's state out of it."""

import logging
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from launcher.devices.rank import Rank
from launcher.errors import UserError
from launcher.optim.update import Updater
from launcher.store.manifest import DamagedCheckpointError, read_manifest, verify_files
from launcher.store.tensors import CheckpointReader
from launcher.train.saving import state_section
from launcher.train.state import ModelState

log = logging.getLogger(__name__)


def newest_whole_checkpoint(
    candidates: Sequence[Path], rank: Rank
) -> tuple[CheckpointReader | None, list[Path]]:
    """The first of rank 0's candidates that is whole, and the damaged ones before it."""
    damage: dict[Path, str] = {}
    for folder in map(Path, rank.broadcast_json([str(folder) for folder in candidates])):
        found = rank.together(partial(_damage_in_share, folder, rank))
        if complaints := list(filter(None, rank.gather_json(found))):
            damage[folder] = complaints[0]
            continue
        for complaint in damage.values() if rank.index == 0 else ():
            log.warning("Damaged checkpoint %s. Using %s.", complaint, folder.name)
        return CheckpointReader(folder, read_manifest(folder)), list(damage)
    if damage:
        advice = "Restore one, or use another run_dir to start again."
        raise UserError("\n".join(["every checkpoint is damaged:", *damage.values(), advice]))
    return None, []


def _damage_in_share(folder: Path, rank: Rank) -> str | None:
    """The ranks share the files out, because one alone would read for minutes."""
    try:
        manifest = read_manifest(folder)
        verify_files(folder, manifest, sorted(manifest.files)[rank.index :: rank.world_size])
    except DamagedCheckpointError as error:
        return str(error)
    return None


def set_aside(damaged: Sequence[Path]) -> None:
    """Keep them for the user, but out of the way of new checkpoints and of `keep`."""
    for folder in damaged:
        aside = folder.with_name(f"{folder.name}.damaged")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)


def load_optimizer_state(reader: CheckpointReader, state: ModelState, updater: Updater) -> None:
    saved_name, options = reader.manifest.config["optimizer"]["name"], updater.options
    sections = {key: state_section(key) for key in options.state_keys()}
    is_complete = all(reader.manifest.names(section) for section in sections.values())
    # Another algorithm's state can have the same key and another meaning.
    if saved_name != options.name or not is_complete:
        if state.rank.index == 0:
            log.warning("The optimizer has changed, so its state starts anew.")
        return
    for shard in state.shards:
        for key, values in updater.state[shard.slot.name].items():
            stored = reader.open(f"{sections[key]}/{shard.slot.name}")
            for piece in shard.pieces(values):
                piece.values.copy_(stored[piece.box])
    updater.update_count = reader.manifest.progress["updates"]
