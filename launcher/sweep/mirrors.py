"""The jobs of a sweep share one `checkpoint.mirror`, and each gets a folder in it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from launcher.checkpoint.run_folder import LOCK_NAME, locked
from launcher.launch.resuming import catch_up_with_mirror
from launcher.options.traits import InRun
from launcher.schema import Config, config_keys
from launcher.store.manifest import checkpoint_folders
from launcher.sweep.folder import SweepFolder, job_identity


def with_own_mirror(config: Config, swept_keys: tuple[str, ...]) -> Config:
    """The folder is named by the config, as a bare machine may number the jobs otherwise.

    Defaults and the working directory are left out, so that any release or machine finds it.
    """
    if (url := config.checkpoint.mirror) is None:
        return config
    values = config.model_dump(mode="json")
    keys, implied = config_keys(values), config.implied
    chosen = {
        name: value
        for name, value in job_identity(values, swept_keys).items()
        if name not in implied
        if name not in keys or value != keys[name].default or keys[name].trait(InRun) is not None
    }
    text = json.dumps(chosen, sort_keys=True, ensure_ascii=False).replace(f'"{os.getcwd()}/', '"')
    if url.startswith("file://"):
        with suppress(OSError):  # The job says why.
            Path(url.removeprefix("file://")).mkdir(exist_ok=True)
    own = f"{url}/job-{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogateescape'))}"
    checkpoint = config.checkpoint.model_copy(update={"mirror": own})
    return config.model_copy(update={"checkpoint": checkpoint})


def restore_jobs(sweep: SweepFolder, configs: Mapping[int, Config]) -> None:
    """Halving reads the jobs' folders before it starts any, so it needs them all back."""
    for number, config in configs.items():
        folder = sweep.folder_of(number)
        if config.checkpoint.mirror is not None and not checkpoint_folders(folder):
            own = config.model_copy(update={"run_dir": str(folder)})
            with locked(folder / LOCK_NAME):
                catch_up_with_mirror(with_own_mirror(own, sweep.swept_keys))
