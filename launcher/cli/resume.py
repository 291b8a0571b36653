"""Continue a run with the config that is saved in its folder.

Overrides change that config: train.steps=N extends a finished run, and the
parallel keys change its layout. A key that changes what is learned must also
be listed in checkpoint.allow_changes. If RUN_DIR is gone, add
checkpoint.mirror=URL to fetch it from its mirror.

To start a branch, name RUN_DIR/checkpoints/step_N and add run_dir=NEW. The
branch is a new run that goes on from that step, with the same optimizer state
and position in the data. The first run is left as it is.
"""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from launcher.checkpoint.branch import is_branch_of, read_branch_point
from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.mirror.index import KEY as MIRROR_KEY
from launcher.checkpoint.run_folder import (
    CONFIG_NAME,
    read_stored_config,
    run_folder_of,
    stored_config_in,
)
from launcher.cli.arguments import command_parser, folder_argument
from launcher.cli.hydra.overrides import override_key
from launcher.cli.hydra.request import Request
from launcher.cli.saved_run import find_plugins_of, override, validate_saved
from launcher.errors import ConfigError, UserError
from launcher.files.megatron_folder import TRAIN_ON, refuse_megatron_checkpoint
from launcher.launch.changes import learning_changes
from launcher.launch.mirror_fetch import fetch_run
from launcher.launch.start import train_from_command
from launcher.options.traits import ONE_START, Follows
from launcher.options.values import Values, get_key, is_under, with_keys
from launcher.schema import Config, config_keys
from launcher.store.manifest import MANIFEST_NAME, behind_link, checkpoint_folders, resumed_manifest


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "resume",
        __doc__,
        "RUN_DIR[/checkpoints/step_N run_dir=NEW] [overrides]",
        example="runs/first train.steps=2000",
    )
    parser.add_argument(
        "run_dir",
        metavar="RUN_DIR",
        type=folder_argument,
        help="the run's folder, or for a branch one of its checkpoint folders",
    )
    return parser


def main(arguments: list[str]) -> int:
    options, overrides = make_parser().parse_known_args(arguments)
    path = options.run_dir
    if not (path / CONFIG_NAME).exists():
        refuse_megatron_checkpoint(path, TRAIN_ON)
    is_checkpoint = (path / MANIFEST_NAME).exists() or (
        path.parent.name == "checkpoints" and not (path / CONFIG_NAME).exists()
    )
    if not is_checkpoint and not (path / CONFIG_NAME).exists():
        _fetch_from_mirror(path, overrides)
    return train_from_command((branch_config if is_checkpoint else resumed_config)(path, overrides))


def _fetch_from_mirror(run_dir: Path, overrides: list[str]) -> None:
    if MIRROR_KEY in map(override_key, overrides):
        own = [line for line in overrides if is_under(override_key(line), [MIRROR_KEY, "env"])]
        values, problems = Request(own).values()
        if problems:
            raise ConfigError(problems)
        fetch_run(run_dir, values)


def resumed_config(run_dir: Path, overrides: list[str]) -> Config:
    stored = read_stored_config(run_dir)
    find_plugins_of(run_dir)
    if "run_dir" in map(override_key, overrides):
        newest = next(iter(checkpoint_folders(run_dir)), run_dir / "checkpoints/step_N")
        raise UserError(
            "run_dir: the command's first argument names the folder. To branch into a new "
            f"run_dir, make that argument a checkpoint, such as {newest}"
        )
    changes = {"run_dir": str(run_dir), **_spent(stored.values, run_dir)}
    return _overridden(stored, changes, overrides)


def branch_config(checkpoint: Path, overrides: list[str]) -> Config:
    """The config that the checkpoint was saved under, for a run in the `run_dir` that is given."""
    checkpoint = behind_link(checkpoint)
    places = [line for line in overrides if override_key(line) == "run_dir"]
    parent = run_folder_of(checkpoint)
    if places and not checkpoint.exists():
        # The same line again goes on with the branch, also once the parent has pruned that step.
        folder = Path(os.path.abspath(os.path.expanduser(places[-1].partition("=")[2])))
        if not (folder / CONFIG_NAME).exists():
            try:
                _fetch_from_mirror(folder, overrides)
            except UserError as failure:
                try:
                    read_branch_point(checkpoint)
                except UserError as cause:
                    raise ConfigError([str(cause), str(failure)]) from None
        if is_branch_of(folder, checkpoint):
            return resumed_config(folder, [line for line in overrides if line not in places])
    manifest = read_branch_point(checkpoint)
    if not places:
        raise UserError(
            f"run_dir: a branch from {checkpoint} needs a folder of its own. Add run_dir=NEW, or "
            f"go on with that run itself: python -m launcher resume {shlex.quote(str(parent))}"
        )
    find_plugins_of(parent)
    stored = stored_config_in(parent, manifest.config)
    keys = config_keys(stored.values)
    changes = {name: key.default for name, key in keys.items() if key.has(ONE_START)}
    changes |= {
        "checkpoint.branch_from": str(checkpoint),
        "checkpoint.branch_steps": None,
        MIRROR_KEY: None,
        "train.stop_after_steps": None,
        "train.stop_after_share": None,
        # With it, the branch would log into its parent's run.
        "env": {
            name: text for name, text in stored.values["env"].items() if name != "WANDB_RUN_ID"
        },
    }
    config = _overridden(stored, changes, overrides, takes_run_dir=True)
    if config.checkpoint.branch_from != str(checkpoint):
        raise UserError("checkpoint.branch_from: the command's first argument names the checkpoint")
    if get_key(stored.values, MIRROR_KEY) and MIRROR_KEY not in map(override_key, overrides):
        lost = (
            f"{MIRROR_KEY}: a branch does not inherit its parent's mirror. Give it one of its "
            "own, or null."
        )
        return config.with_warnings([lost])
    return config


def _overridden(
    stored: StoredConfig, changes: Values, overrides: list[str], takes_run_dir: bool = False
) -> Config:
    # The saved node_rank is node 0's. Without one, the rendezvous numbers the nodes.
    saved = with_keys(stored.values, changes | {"parallel.node_rank": None})
    values, given, problems = override(saved, overrides, takes_run_dir)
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
    manifest = resumed_manifest(run_dir)
    changes: dict[str, Any] = {}
    changes["train.stop_after_share"] = None
    stop_step = get_key(saved, "train.stop_after_steps")
    if isinstance(stop_step, int) and stop_step <= manifest.step:
        changes["train.stop_after_steps"] = None
    checkpointed = StoredConfig.of(manifest.config).values
    if not learning_changes(checkpointed, saved):
        for name, key in config_keys(saved).items():
            if key.has(ONE_START) and get_key(checkpointed, name) == get_key(saved, name):
                changes[name] = key.default
    return changes
