"""Continue a run from its folder's own config, from any working directory.

Overrides follow RUN_DIR: train.steps=... extends a finished run, and parallel.* changes the layout.
A change to what is learned must be listed in checkpoint.allow_changes.
"""

from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import read_stored_config
from launcher.checkpoint.stored_config import StoredConfig
from launcher.cli.saved_run import command_parser, find_plugins_of, override, validate_saved
from launcher.files.manifest import checkpoint_folders, find_checkpoint
from launcher.launch.resuming import learning_changes
from launcher.launch.start import train_from_command
from launcher.options.traits import ONE_START, Follows
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import Config, config_keys


def main(arguments: list[str]) -> int:
    parser = command_parser("resume", __doc__, "RUN_DIR [overrides]")
    options, overrides = parser.parse_known_args(arguments)
    return train_from_command(resumed_config(options.run_dir, overrides))


def resumed_config(run_dir: Path, overrides: list[str]) -> Config:
    stored = read_stored_config(run_dir)
    saved = stored.values
    find_plugins_of(run_dir)
    # The saved node_rank is node 0's. Without one, the rendezvous numbers the nodes.
    changes = {"run_dir": str(run_dir), "parallel.node_rank": None, **_spent(saved, run_dir)}
    values, given, problems = override(with_keys(saved, changes), overrides)
    followers = [
        name
        for name, key in config_keys(values).items()
        if name in stored.implied and name not in given
        if (follows := key.trait(Follows)) and follows.cause in given
    ]
    values = with_keys(values, dict.fromkeys(followers))
    return validate_saved(values, stored.implied, given, problems)


def _spent(saved: Values, run_dir: Path) -> dict[str, Any]:
    """Keys that were meant for one start only, and have done their work."""
    if not checkpoint_folders(run_dir):
        return {}
    manifest = find_checkpoint(run_dir, verify=False)[1]
    changes: dict[str, Any] = {}
    stop_step = get_key(saved, "train.stop_after_steps")
    if isinstance(stop_step, int) and stop_step <= manifest.step:
        changes["train.stop_after_steps"] = None
    checkpointed = StoredConfig.of(manifest.config).values
    if not learning_changes(checkpointed, saved):
        for name, key in config_keys(saved).items():
            if key.has(ONE_START) and get_key(checkpointed, name) == get_key(saved, name):
                changes[name] = key.default
    return changes
