"""Continue a run from its folder's own config, from any working directory.

Overrides follow RUN_DIR: train.steps=... extends a finished run, and parallel.* changes the layout.
A change to what is learned must be listed in checkpoint.allow_changes.
"""

from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import read_config_values
from launcher.cli.saved_run import command_parser, find_plugins_of, override, validate_saved
from launcher.files.manifest import checkpoint_folders, find_checkpoint
from launcher.launch.keys import Values, get_key, with_keys
from launcher.launch.resuming import learning_changes
from launcher.launch.start import train_from_command
from launcher.schema import Config

# A saved config holds these filled in from another key. When that one changes, they follow it.
FOLLOWS = {
    "dataset.pack": "dataset.neat_pack",
    "dataset.reset_attention_mask": "dataset.neat_pack",
    "dataset.reset_position_ids": "dataset.neat_pack",
    "model.attention_dropout": "model.dropout",
}


def main(arguments: list[str]) -> int:
    parser = command_parser("resume", __doc__, "RUN_DIR [overrides]")
    options, overrides = parser.parse_known_args(arguments)
    return train_from_command(resumed_config(options.run_dir, overrides))


def resumed_config(run_dir: Path, overrides: list[str]) -> Config:
    saved = read_config_values(run_dir)
    find_plugins_of(run_dir)
    # The saved node_rank is node 0's. Without one, the rendezvous numbers the nodes.
    changes = {"run_dir": str(run_dir), "parallel.node_rank": None, **_spent(saved, run_dir)}
    values, given, problems = override(with_keys(saved, changes), overrides)
    followers = [
        key
        for key, cause in FOLLOWS.items()
        if cause in given and key not in given and get_key(saved, key) == get_key(saved, cause)
    ]
    return validate_saved(with_keys(values, dict.fromkeys(followers)), given, problems)


def _spent(saved: Values, run_dir: Path) -> dict[str, Any]:
    """Keys that were meant for one start only, and have done their work."""
    if not checkpoint_folders(run_dir):
        return {}
    manifest = find_checkpoint(run_dir, verify=False)[1]
    changes: dict[str, Any] = {}
    stop_step = get_key(saved, "train.stop_after_steps")
    if isinstance(stop_step, int) and stop_step <= manifest.step:
        changes["train.stop_after_steps"] = None
    if not learning_changes(manifest.config, saved):
        for key, default in (("checkpoint.allow_changes", []), ("checkpoint.load_optimizer", True)):
            if get_key(manifest.config, key) == get_key(saved, key):
                changes[key] = default
    return changes
