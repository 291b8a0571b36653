"""Print the loss and perplexity of a run's newest checkpoint, or of a checkpoint folder.

It takes the run's validation data, or all of another file with dataset.path=FILE (at most
train.eval_batches batches of it). Nothing in the run's folder is changed.
"""

import json
import logging
from pathlib import Path
from typing import Any

from launcher.checkpoint.run_folder import read_config_values, read_implied
from launcher.checkpoint.stored_config import StoredConfig
from launcher.cli.saved_run import command_parser, find_plugins_of, override, validate_saved
from launcher.devices import guess_device
from launcher.errors import StoppedError
from launcher.files.manifest import MANIFEST_NAME, checkpoint_folders, find_checkpoint
from launcher.launch.cluster import find_placement
from launcher.launch.start import evaluate
from launcher.options.dataset import DatasetOptions
from launcher.options.keys import own_keys
from launcher.options.run import ParallelOptions, TrainOptions
from launcher.options.traits import DATA_SOURCE, SPLITS_MODEL, TRAINING_ONLY
from launcher.options.values import Values, get_key, is_under, with_keys
from launcher.schema import Config, keys_with

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    usage = "RUN_DIR [--weights raw|ema] [--json] [overrides]"
    parser = command_parser("eval", __doc__, usage)
    parser.add_argument("--weights", choices=("raw", "ema"), default="raw", help="default: raw")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    options, overrides = parser.parse_known_args(arguments)
    config = evaluation_config(options.run_dir, overrides, options.weights)
    try:
        result = evaluate(config, options.run_dir, options.weights)
    except StoppedError as error:
        return 128 + error.number
    placement = find_placement()
    if (placement is None or placement.is_first) and not config.parallel.node_rank:
        print(json.dumps(result) if options.json else _as_text(result))
    return 0


def evaluation_config(path: Path, overrides: list[str], weights: str) -> Config:
    is_checkpoint = (path / MANIFEST_NAME).exists()
    if not is_checkpoint and not checkpoint_folders(path):
        read_config_values(path)  # It says best what the folder is, if it is no run.
    checkpoint, manifest = find_checkpoint(path, verify=False)
    if weights == "ema":
        manifest.section_of(weights, "--weights", checkpoint)  # It refuses a run without them.
    run_dir = checkpoint.parent.parent
    find_plugins_of(run_dir)
    stored = StoredConfig.of(manifest.config, read_implied(run_dir))
    values, given, problems = override(_saved_values(stored.values, run_dir), overrides)
    for_training = keys_with(TRAINING_ONLY, values)
    problems += [f"{key}: eval does not train." for key in given if is_under(key, for_training)]
    if "dataset" in given:
        # Picking the group resets its keys, and the loss would not be comparable with the run's.
        keys = {f"dataset.{name}": key for name, key in own_keys(DatasetOptions).items()}
        kept = [
            name for name, key in keys.items() if not key.has(DATA_SOURCE) and name not in given
        ]
        values = with_keys(values, {name: get_key(stored.values, name) for name in kept})
    return validate_saved(_with_data(values, given), stored.implied, given, problems)


def _saved_values(saved: Values, run_dir: Path) -> Values:
    parallel = ParallelOptions(timeout_minutes=saved["parallel"]["timeout_minutes"]).model_dump()
    changes: Values = {
        "run_dir": str(run_dir),
        "parallel": parallel,
        "train.device": "cpu" if saved["train"]["device"] == "cpu" else "auto",
        "train.eval_batches": saved["train"]["eval_batches"] or TrainOptions().eval_batches,
        "train.eval_every": None,
        "checkpoint.allow_changes": [],
    }
    if guess_device("auto") != "cpu" and saved["train"]["device"] != "cpu":
        changes |= {key: get_key(saved, key) for key in keys_with(SPLITS_MODEL)}
    return with_keys(saved, changes)


def _with_data(values: Values, given: list[str]) -> Values:
    changes: dict[str, Any] = {}
    if "dataset.path" in given and not {"dataset.val_path", "dataset.split"} & set(given):
        # Whoever names a file wants its loss, not that of the 2% that training would hold out.
        changes = {"dataset.val_path": get_key(values, "dataset.path"), "dataset.split": None}
    elif "dataset.path" in given and "dataset.val_path" not in given:
        changes = {"dataset.val_path": None}
    if "dataset.path" in given and "dataset.weights" not in given:
        changes["dataset.weights"] = None
    if "dataset.path" in given:
        # The run's subset and splits are those of other data.
        parts = get_key(values, "dataset.parts") or {}
        if "dataset.parts" not in given:
            changes["dataset.parts"] = {p: parts[p] for p in parts if f"dataset.parts.{p}" in given}
        if "dataset.subset" not in given:
            changes["dataset.subset"] = None
    values = with_keys(values, changes)
    held_out = get_key(values, "dataset.val_path")
    if held_out and get_key(values, "dataset.name") == "demo" and "dataset" not in given:
        path = get_key(values, "dataset.path") or held_out
        values = with_keys(values, {"dataset.name": "files", "dataset.path": path})
    return values


def _as_text(result: dict[str, Any]) -> str:
    width = max(map(len, result))
    return "\n".join(
        f"{key:<{width}}  {f'{value:.6f}' if isinstance(value, float) else value}"
        for key, value in result.items()
    )
