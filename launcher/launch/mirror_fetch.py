"""Restores a run before its config is known, for a config that needs the run's own files."""

import math
import os
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from launcher.checkpoint import run_folder
from launcher.checkpoint.mirror.index import KEY
from launcher.checkpoint.mirror.restoring import RESTORE_LOCK_NAME
from launcher.errors import UserError
from launcher.hiding import hide_in_text
from launcher.launch.mirror_start import meet_mirror
from launcher.launch.resuming import leaving_no_empty_run, require_unused
from launcher.options.store_url import MirrorUrl
from launcher.options.values import Values, get_key
from launcher.store.manifest import Manifest, checkpoint_folders


def fetch_run(run_dir: Path, values: Values, first_weights: str | None = None) -> None:
    """`values` are not validated. With `first_weights`, only a run that began with those."""
    try:
        url = TypeAdapter(MirrorUrl).validate_python(get_key(values, KEY))
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"{KEY}: {reason}") from None
    variables = {str(name): str(value) for name, value in dict(values.get("env") or {}).items()}
    hide_in_text(variables)

    def check(manifest: Manifest, records: Path) -> None:
        if first_weights is not None and not manifest.began_with(first_weights):
            raise UserError(f"{KEY}: {url} holds a run that did not begin with {first_weights}")

    is_new, folder = not run_dir.exists(), run_folder.make_folder(str(run_dir))
    # Each node does this, and the first one's download serves all.
    with (
        leaving_no_empty_run(folder, is_new),
        run_folder.locked(folder / RESTORE_LOCK_NAME, wait_seconds=math.inf),
    ):
        if not checkpoint_folders(folder):
            if not run_folder.is_run(folder):
                require_unused(folder, "run")
            with run_folder.locked(folder / run_folder.LOCK_NAME):
                meet_mirror(folder, url, variables, check)
        if not checkpoint_folders(folder):
            raise UserError(f"{KEY}: {url} holds no checkpoint")


def fetch_if_first_weights_are_gone(values: Values) -> bool:
    """Then only the run's own checkpoint can tell the model's shape. True if there now is one."""
    source = get_key(values, "checkpoint.init_from") or get_key(values, "model.path")
    run_dir = values.get("run_dir")
    if not (get_key(values, KEY) and isinstance(source, str) and isinstance(run_dir, str)):
        return False
    source, folder = os.path.expanduser(source), Path(run_dir).expanduser()
    if os.path.exists(source):
        return False
    fetch_run(folder, values, source)
    return True
