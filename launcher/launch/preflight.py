"""The slow and fallible work before a node's ranks start, or before a job joins a queue."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from launcher.families.nf4 import require_package
from launcher.launch.job import Failure, Job
from launcher.launch.keys import with_absolute_paths
from launcher.launch.resuming import check_branch, is_new_branch
from launcher.options.store_url import is_store_url
from launcher.options.traits import NOT_AN_INPUT
from launcher.planning.plan import missing_paths
from launcher.schema import Config, keys_with
from launcher.store.manifest import checkpoint_folders, step_in_name
from launcher.train.callbacks.loading import callback_class
from launcher.train.start.inputs import (
    build_data_cache,
    fetch_reference,
    fetch_weights,
    pretrained_model,
    require_vocabulary,
    starting_manifest,
)
from launcher.train.tasks.requests import check_tasks

# For clusters whose login nodes must not download or tokenise.
IN_JOB_VARIABLE = "LAUNCHER_PREPARE_IN_JOB"

log = logging.getLogger(__name__)


def input_sections() -> set[str]:
    """The top-level keys that decide which data and weights are prepared."""
    return set(Config.model_fields) - set(keys_with(NOT_AN_INPUT))


def preflight(job: Job) -> Failure | None:
    """Prepare a job's inputs, and say why if that fails.

    A new tokenizer imports torch, so the process must already have the ranks' variables.
    """
    if job.has_preflight:
        try:
            prepare_inputs(job.config, job.checkpoint)
        except (Exception, SystemExit) as error:
            return Failure.of(error, None)
    return None


def prepare_inputs(config: Config, evaluated: str | None = None) -> None:
    """Build the data cache and fetch the weights. `evaluated` is the checkpoint of `eval`."""
    config = with_absolute_paths(config)
    require_vocabulary(config)
    if lora := config.finetune.lora:
        require_package(lora.base_precision)
    for reference in config.train.callbacks if evaluated is None else ():
        callback_class(reference)
    if evaluated is None:
        check_tasks(config)
    start = starting_manifest(config, evaluated)
    model = pretrained_model(config, start)
    # A mistyped path should not show only after a download of an hour.
    if any(key.startswith("dataset.") for key, _ in missing_paths(config)):
        build_data_cache(config, trains=evaluated is None)
    fetch_weights(model)
    fetch_reference(config, start)
    build_data_cache(config, trains=evaluated is None)


def prepare_for_submission(configs: Iterable[Config]) -> None:
    """Prepare on the submitting machine whatever it can. The jobs see to the rest."""
    if os.environ.get(IN_JOB_VARIABLE, "0") not in ("", "0"):
        return
    configs = list(configs)
    for config in configs:
        for doubt in check_branch_if_here(config):
            log.warning("%s", doubt)
    # The jobs of a sweep mostly read the same inputs.
    distinct = {config.model_dump_json(include=input_sections()): config for config in configs}
    said: set[str] = set()
    for config in distinct.values():
        for reason in _prepare_here(config):
            if reason not in said:
                said.add(reason)
                log.warning("%s The job will check and prepare that when it starts.", reason)


def check_branch_if_here(config: Config) -> list[str]:
    """Refuses what a new branch's start would. Its parent may be on another machine."""
    if not is_new_branch(config):
        return []
    checkpoint = Path(str(config.checkpoint.branch_from))
    if not checkpoint.exists() and not _has_been_passed(checkpoint):
        return [f"checkpoint.branch_from: {checkpoint} is not on this machine."]
    check_branch(with_absolute_paths(config))
    return []


def _has_been_passed(checkpoint: Path) -> bool:
    """Whether its run is here and has a later one, so that it cannot appear any more."""
    step, saved = step_in_name(checkpoint), checkpoint_folders(checkpoint.parent.parent)
    return step is not None and any((step_in_name(each) or 0) > step for each in saved[:1])


def _prepare_here(config: Config) -> list[str]:
    """Why some of the work is left to the job."""
    from launcher.data.storage.cache import UnwritableCacheError

    if moved := [name for name in config.env if name.startswith(("HF_", "XDG_CACHE_HOME"))]:
        return [f"env.{moved[0]}: the job may use other caches than this machine."]
    if config.env and any(map(is_store_url, config.dataset.paths + config.dataset.val_paths)):
        return ["env: the job may reach another store than this machine."]
    missing = dict(missing_paths(config))
    reasons = [f"{key}: {path} is not on this machine." for key, path in missing.items()]
    if config.model.vocab_size is None and missing.keys() & {"model.path", "tokenizer.path"}:
        return reasons
    require_vocabulary(config)
    if not missing.keys() & {"model.path", "checkpoint.init_from"}:
        fetch_weights(pretrained_model(config, starting_manifest(config)))
        if (frozen := config.finetune.frozen) and frozen.key not in missing:
            fetch_reference(config, starting_manifest(config))
    lacks_tokenizer = "model.path" in missing and config.tokenizer.path == config.model.path
    lacks_data = lacks_tokenizer or any(key.startswith(("dataset", "tokenizer")) for key in missing)
    if not lacks_tokenizer and not any(key.startswith(("tokenizer", "train")) for key in missing):
        check_tasks(config)
    if not lacks_data and not config.dataset.no_shared_storage:
        try:
            build_data_cache(config)
        except UnwritableCacheError as error:
            reasons.append(str(error))
    return reasons
