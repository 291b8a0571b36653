"""The jobs of a sweep share one `checkpoint.mirror`, and each gets a folder in it."""

import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from launcher.options.traits import InRun
from launcher.schema import Config, config_keys
from launcher.sweep.folder import job_identity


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
        if name not in keys or keys[name].trait(InRun) or value != keys[name].default
    }
    text = json.dumps(chosen, sort_keys=True, ensure_ascii=False).replace(f'"{os.getcwd()}/', '"')
    if url.startswith("file://"):
        with suppress(OSError):  # The job says why.
            Path(url.removeprefix("file://")).mkdir(exist_ok=True)
    own = f"{url}/job-{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogateescape'))}"
    checkpoint = config.checkpoint.model_copy(update={"mirror": own})
    return config.model_copy(update={"checkpoint": checkpoint})
