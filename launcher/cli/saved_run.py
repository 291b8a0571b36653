"""What a command's SOURCE is, and a run's saved config with overrides on top. No torch."""

import os
import sys
from functools import partial
from pathlib import Path

from launcher.checkpoint.run_folder import (
    RUN_NAME,
    read_config_values,
    read_record,
    refuse_sweep,
    run_folder_of,
)
from launcher.cli.compose import validate
from launcher.cli.hydra.request import Request
from launcher.errors import ConfigError, UserError
from launcher.families.registry import FAMILIES
from launcher.files.hub import HUB_ID
from launcher.files.peft import ADAPTER_CONFIG, is_peft_adapter
from launcher.launch.cluster import find_placement, place
from launcher.launch.refilling import validate_refilling
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import Config, import_plugins
from launcher.store.manifest import Manifest, find_checkpoint, holds_run_weights


def is_huggingface(source: str) -> bool:
    """If not, it is a run or a checkpoint. Anything else is refused."""
    path = Path(source)
    if holds_run_weights(path):
        return False
    if (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists():
        return True
    # runs/frist is a mistyped run, and no reason to ask the hub.
    is_in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    if not path.exists() and not is_in_local_folder and HUB_ID.fullmatch(source):
        return True
    read_config_values(path.absolute())  # It says best what the folder is, if it is no run.
    return False


def huggingface_config(source: str, values: Values | None = None) -> Config:
    """The Config of a run that starts from this model or adapter. Errors name no key for it."""
    path = os.path.abspath(source) if os.path.exists(source) else source
    key = "model.adapter" if is_peft_adapter(source) else "model.path"
    lora = get_key(values or {}, "finetune.lora") or {}
    if key == "model.adapter" and lora.get("base_precision") and not lora.get("adapter"):
        key = "finetune.lora.adapter"  # As in QLoRA: merged first, it would be quantised too.
    try:
        return Config(**with_keys(values or {}, {"model.name": "hf", key: path}))
    except ConfigError as error:
        raise ConfigError(line.removeprefix(f"{key}: ") for line in error.problems) from None


def find_model(
    path: Path, weights: str, base_path: str | None, ignores_spec: bool
) -> tuple[Path, Manifest]:
    """The checkpoint that `export` or `generate` reads, if their flags suit it."""
    refuse_sweep(path)
    checkpoint, manifest = find_checkpoint(path)
    config, model = manifest.config, manifest.config["model"]
    manifest.section_of(weights, "--weights", checkpoint)  # It refuses a run without them.
    # The run's plugins are imported only if its family is not one of ours.
    if manifest.progress.get("family_plugin") or model["family"] not in (None, *FAMILIES):
        find_plugins_of(run_folder_of(checkpoint))
        if problems := import_plugins(config["plugins"]):
            raise ConfigError(problems)
    if base_path is not None and not (model["path"] or config["checkpoint"]["init_from"]):
        raise UserError("--base: this run did not start from a model.path")
    if model["spec"] and not ignores_spec:
        raise UserError(
            f"model.spec: transformers cannot run the custom layers of {model['spec']}. If they "
            "compute the same as the standard layers, add --ignore-spec"
        )
    return checkpoint, manifest


def find_plugins_of(run_dir: Path) -> None:
    """Modules that were found in the run's first working directory are found from any."""
    folder = (read_record(run_dir / RUN_NAME) or {}).get("working_directory")
    if isinstance(folder, str) and folder not in sys.path:
        sys.path.append(folder)


def override(
    saved: Values, arguments: list[str], takes_run_dir: bool = False
) -> tuple[Values, list[str], list[str]]:
    """The values, the keys that the user gave, and the problems so far."""
    request = Request(arguments, base=saved)
    request.refuse_other_flags()
    values, problems = request.values()
    given = request.given_keys
    if "run_dir" in given and not takes_run_dir:
        problems.append(
            "run_dir: the command's first argument names the folder. Leave this key out."
        )
    problems += [f"{k}: this command has no use for it." for k in given if k.startswith("hydra")]
    return place(values, given, problems), given, problems


def validate_saved(
    values: Values, implied: Values, given: list[str], problems: list[str]
) -> Config:
    """The Config for a run's `values` after the overrides, which set the keys `given`."""
    placement = find_placement()
    given = [*given, *(placement.keys if placement else ())]
    return validate(values, problems, partial(validate_refilling, implied=implied, given=given))
