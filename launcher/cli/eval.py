"""Score a run's newest checkpoint, another checkpoint or a Hugging Face model.

By default it prints the loss on the run's validation data. For other data, add
dataset.path=FILE. At most train.eval_rows rows are read.

With --answers it answers the prompts in a file, and prints the share that match
the file's own answers exactly. With --tasks it runs benchmarks of lm-eval.
Nothing in the run's folder is changed.

A run reads the file as it read its training data. For a Hugging Face model,
name other columns, as in dataset.columns.instruction=question.
"""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.checkpoint.run_folder import read_config_values, run_folder_of, stored_config_in
from launcher.cli.arguments import add_weights_flag, source_parser
from launcher.cli.hydra.request import Request
from launcher.cli.saved_run import (
    find_plugins_of,
    huggingface_config,
    is_huggingface,
    override,
    validate_saved,
)
from launcher.cli.scoring.flags import add_scoring_flags, check_scoring_flags
from launcher.cli.source_models import SourceModels
from launcher.devices import guess_device
from launcher.errors import ConfigError, StoppedError
from launcher.files.peft import is_peft_adapter
from launcher.launch.cluster import find_placement, place
from launcher.launch.start import evaluate
from launcher.options.dataset import DatasetOptions
from launcher.options.finetune import FinetuneOptions
from launcher.options.keys import own_keys
from launcher.options.parallel import ParallelOptions
from launcher.options.traits import CHANGES_TOKENS, DATA_SOURCE, SPLITS_MODEL, TRAINING_ONLY
from launcher.options.values import Values, get_key, is_under, with_keys
from launcher.schema import Config, keys_with
from launcher.store.manifest import MANIFEST_NAME, checkpoint_folders, find_checkpoint

DATA_KEYS = ("dataset", "dataset.path", "dataset.val_path")

log = logging.getLogger(__name__)


def make_parser() -> argparse.ArgumentParser:
    parser = source_parser(
        "eval",
        __doc__,
        "SOURCE [--answers FILE | --tasks A,B] [options] [overrides]",
        example="runs/first dataset.path=held_out.txt",
    )
    add_weights_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one line of JSON")
    add_scoring_flags(parser)
    return parser


def main(arguments: list[str]) -> int:
    parser = make_parser()
    options, overrides = parser.parse_known_args(arguments)
    check_scoring_flags(parser, options, overrides)
    if options.answers is not None or options.tasks is not None:
        result = _scores(options, overrides)
        print(json.dumps(result) if options.json else _as_text(result))
        return 0
    if is_huggingface(options.source):
        config = huggingface_evaluation_config(options.source, overrides, options.weights)
        evaluated = Path(str(config.model.path))
    else:
        evaluated = Path(os.path.abspath(options.source))
        config = evaluation_config(evaluated, overrides, options.weights)
    try:
        result = evaluate(config, evaluated, options.weights)
    except StoppedError as error:
        return 128 + error.number
    placement = find_placement()
    if (placement is None or placement.is_first) and not config.parallel.node_rank:
        print(json.dumps(result) if options.json else _as_text(result))
    return 0


def _scores(options: argparse.Namespace, overrides: list[str]) -> dict[str, Any]:
    if options.tasks is not None and options.compare is None:
        options.compare = False
    models = SourceModels(options)
    about = {"step": models.manifest and models.manifest.step, "weights": options.weights}
    if options.tasks is not None:
        from launcher.cli.scoring.tasks import score_tasks

        return about | score_tasks(models)
    from launcher.cli.scoring.answers import score_answers

    return about | score_answers(models, overrides)


def evaluation_config(path: Path, overrides: list[str], weights: str) -> Config:
    is_checkpoint = (path / MANIFEST_NAME).exists()
    if not is_checkpoint and not checkpoint_folders(path):
        read_config_values(path)  # It says best what the folder is, if it is no run.
    checkpoint, manifest = find_checkpoint(path, verify=False)
    if weights == "ema":
        manifest.section_of(weights, "--weights", checkpoint)  # It refuses a run without them.
    run_dir = run_folder_of(checkpoint)
    find_plugins_of(run_dir)
    stored = stored_config_in(run_dir, manifest.config)
    values, given, problems = override(_saved_values(stored.values, run_dir), overrides)
    problems += _training_keys(values, given)
    if get_key(values, "model.mup") != get_key(stored.values, "model.mup"):
        problems.append(
            "model.mup: the weights work only with the µP settings that they were trained with. "
            "Leave it out."
        )
    if manifest.progress.get("imported_from") and not any(k in given for k in DATA_KEYS):
        problems.append("dataset.path: imported weights have no data of their own. Give a file.")
    if "dataset" in given:
        # Picking the group resets its keys, and the loss would not be comparable with the run's.
        keys = {f"dataset.{name}": key for name, key in own_keys(DatasetOptions).items()}
        kept = [
            name for name, key in keys.items() if not key.has(DATA_SOURCE) and name not in given
        ]
        values = with_keys(values, {name: get_key(stored.values, name) for name in kept})
    if "finetune" in given:
        values = _with_saved_finetune(values, stored.values, given)
    # Other data than the run's is scored only where a key that was given asks for it.
    asked = [key for key in given if key == "dataset" or is_under(key, keys_with(CHANGES_TOKENS))]
    asked += ["finetune.name"] * any(key in ("finetune", "finetune.name") for key in given)
    values = with_keys(_with_data(values, given), {"checkpoint.allow_changes": asked})
    return validate_saved(values, stored.implied, given, problems)


def huggingface_evaluation_config(source: str, overrides: list[str], weights: str) -> Config:
    """With the defaults of a new run. Unless `finetune` is given, the data says what it is."""
    request = Request(overrides)
    request.refuse_other_flags()
    (values, problems), given = request.values(), request.given_keys
    problems += _training_keys(values, given)
    # An adapter's base may have moved.
    named = "model.adapter" if is_peft_adapter(source) else "model.path"
    for key in {"run_dir", "model", "model.name", named}.intersection(given):
        problems.append(f"{key}: the command's first argument names the model. Leave this key out.")
    if weights == "ema":
        problems.append("--weights: only a run has EMA weights.")
    if not any(key.startswith("dataset") for key in given) and not get_key(values, "dataset.path"):
        problem = "dataset.path: a Hugging Face model has no data of its own. Give a file."
        if not Path(source).exists():  # It may be a mistyped run.
            problem += f" (There is no folder {source}, so it is taken as a hub id.)"
        problems.append(problem)
    values = _with_data(place(values, given, problems), given)
    if problems:
        raise ConfigError(problems)
    if get_key(values, "finetune.name") == "none" and not {"finetune", "finetune.name"} & {*given}:
        values = with_keys(values, {"finetune.name": _finetune_for(values)})
    config = huggingface_config(source, values)
    if (frozen := config.finetune.frozen) and frozen.path is None:
        advice = f" Give its base as {frozen.key}." if frozen.key else ""
        advice += " Or add finetune.preference.loss=simpo." * bool(config.finetune.preference)
        log.warning("The model is its own reference, so every margin is 0.%s", advice)
    return config


def _with_saved_finetune(values: Values, saved: Values, given: list[str]) -> Values:
    """The group picks the kind of data. Its defaults must not scale the run's adapters anew."""
    kept = {
        f"{section}.{name}": value
        for section in ("finetune.lora", "finetune.preference", "finetune.distill")
        if get_key(values, section)
        for name, value in (get_key(saved, section) or {}).items()
    }
    # A plugin's own keys, where it is the run's objective that is picked again.
    names = {str(get_key(each, "finetune.name")).removesuffix("_lora") for each in (values, saved)}
    if len(names) == 1:
        own = saved["finetune"].keys() - FinetuneOptions.model_fields.keys()
        kept |= {f"finetune.{name}": saved["finetune"][name] for name in own}
    typed = set(given) - {"finetune"}
    return with_keys(values, {key: kept[key] for key in kept if not is_under(key, typed)})


def _finetune_for(values: Values) -> str:
    from launcher.data.kinds import finetune_for

    try:
        return finetune_for(DatasetOptions(**values["dataset"]))
    except ValidationError:
        return "none"  # The whole config's validation says what is wrong.


def _training_keys(values: Values, given: list[str]) -> list[str]:
    for_training = keys_with(TRAINING_ONLY, values)
    return [f"{key}: eval does not train." for key in given if is_under(key, for_training)]


def _saved_values(saved: Values, run_dir: Path) -> Values:
    parallel = ParallelOptions(timeout_minutes=saved["parallel"]["timeout_minutes"]).model_dump()
    changes: Values = {
        "run_dir": str(run_dir),
        "parallel": parallel,
        "train.device": "cpu" if saved["train"]["device"] == "cpu" else "auto",
        "train.eval_batches": saved["train"]["eval_batches"] or None,
        "train.eval_every": None,
        "train.batch_schedule": None,
        "checkpoint.allow_changes": [],
    }
    if guess_device("auto") != "cpu" and saved["train"]["device"] != "cpu":
        changes |= {key: get_key(saved, key) for key in keys_with(SPLITS_MODEL)}
    return with_keys(saved, changes)


def _for_other_data(values: Values, given: list[str]) -> Values:
    """What a new dataset.path changes. The run's splits, weights and subset are of other data."""
    parts = get_key(values, "dataset.parts") or {}
    changes = {
        "dataset.val_path": None,
        "dataset.weights": None,
        "dataset.weight_schedule": None,
        "dataset.subset": None,
        "dataset.parts": {name: parts[name] for name in parts if f"dataset.parts.{name}" in given},
        # Every model is scored on the same tokens of a file, whenever it was trained.
        "dataset.reader_version": DatasetOptions().reader_version,
    }
    if not {"dataset.val_path", "dataset.split"} & set(given):
        # Whoever names a file wants its loss, not that of the 2% that training would hold out.
        changes |= {"dataset.val_path": get_key(values, "dataset.path"), "dataset.split": None}
    is_sized = {"train.eval_rows", "train.eval_batches"} & set(given)
    if not (is_sized or get_key(values, "train.eval_rows")):
        changes |= {"train.eval_rows": None, "train.eval_batches": None}
    return {key: value for key, value in changes.items() if key not in given}


def _with_data(values: Values, given: list[str]) -> Values:
    if {"dataset.path", "dataset.val_path"} & set(given) and "dataset.max_rows" not in given:
        values = with_keys(values, {"dataset.max_rows": None})  # It cut the run's own files.
    if "dataset.path" in given:
        values = with_keys(values, _for_other_data(values, given))
    path = get_key(values, "dataset.path") or get_key(values, "dataset.val_path")
    if path and get_key(values, "dataset.name") == "demo" and "dataset" not in given:
        values = with_keys(values, {"dataset.name": "files", "dataset.path": path})
    return values


def _as_text(result: dict[str, Any]) -> str:
    width = max(map(len, result))
    return "\n".join(
        f"{key:<{width}}  {f'{value:.6f}' if isinstance(value, float) else value}"
        for key, value in result.items()
        if value is not None
    )
