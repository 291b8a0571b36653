"""A run's folder and a sweep's: their files, their format version and their lock. No torch."""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import yaml

from launcher.checkpoint.migration import StoredConfig
from launcher.checkpoint.private_variables import with_private_variables, write_private_variables
from launcher.errors import ConfigError, UserError
from launcher.files.atomic import write_atomically
from launcher.files.megatron_folder import refuse_megatron_checkpoint
from launcher.files.text import read_text
from launcher.files.yaml_text import parse_yaml
from launcher.hiding import private_variables, with_hidden_variables
from launcher.schema import Config
from launcher.store.manifest import (
    DamagedCheckpointError,
    checkpoint_folders,
    read_manifest,
    write_manifest,
)

FORMAT_VERSION = 1
CONFIG_NAME = "config.yaml"
IMPLIED_NAME = "implied.json"
RUN_NAME = "run.json"
SUMMARY_NAME = "summary.json"
SWEEP_NAME = "sweep.json"
LOCK_NAME = ".lock"

log = logging.getLogger(__name__)
_held_locks: set[TextIO] = set()


def read_record(path: Path) -> dict[str, Any] | None:
    """One of the folder's versioned JSON files, or None if it is not there."""
    try:
        record = dict(json.loads(path.read_bytes()))
        version = int(record["format_version"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: it is damaged, or was not written by the launcher") from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path}: format {version} is newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade the launcher."
        )
    return record


def write_record(path: Path, fields: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({**fields, "format_version": FORMAT_VERSION}, indent=1))


def is_run(path: Path) -> bool:
    return read_record(path / RUN_NAME) is not None or bool(checkpoint_folders(path))


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_NAME).is_file()


def refuse_sweep(path: Path) -> None:
    if is_sweep(path):
        raise UserError(f"{path} is a sweep. Name one of its jobs, such as {path / '0'}")


def run_folder_of(checkpoint: Path) -> Path:
    """The run's `checkpoints` may be a link to another disk, or `checkpoint` a link into a run."""
    resolved = checkpoint.resolve().parent.parent
    as_given = Path(os.path.abspath(checkpoint)).parent.parent
    return resolved if (resolved / CONFIG_NAME).is_file() else as_given


def read_config_values(run_dir: Path) -> dict[str, Any]:
    """The run's config.yaml as it is written, not yet validated."""
    path = run_dir / CONFIG_NAME
    if not path.is_file():
        refuse_sweep(run_dir)
        refuse_megatron_checkpoint(run_dir)
        reason = f"not a run: it has no {CONFIG_NAME}" if run_dir.exists() else "no such folder"
        raise UserError(f"{run_dir}: {reason}")
    read_record(run_dir / RUN_NAME)
    values = parse_yaml(read_text(path), path)
    if not isinstance(values, dict) or not values or not all(isinstance(k, str) for k in values):
        raise UserError(f"{path}: it does not hold a config")
    return values


def read_implied(run_dir: Path) -> dict[str, Any] | None:
    """The run's record of the keys that nobody typed. Release 0.1 kept none."""
    path = run_dir / IMPLIED_NAME
    if (record := read_record(path)) is None:
        return None
    if not isinstance(record.get("keys"), dict):
        raise UserError(f"{path}: it is damaged, or was not written by the launcher")
    return dict(record["keys"])


def read_stored_config(run_dir: Path) -> StoredConfig:
    """The run's config.yaml with this release's keys, not yet validated."""
    return stored_config_in(run_dir, read_config_values(run_dir))


def stored_config_in(run_dir: Path, written: dict[str, Any]) -> StoredConfig:
    """The config of the run, or of one of its checkpoints, with what the folder adds to it."""
    return StoredConfig.of(with_private_variables(written, run_dir), read_implied(run_dir))


def load_config(run_dir: Path | str) -> Config:
    """The run's config, with `run_dir` where the folder is now."""
    stored = read_stored_config(Path(run_dir))
    try:
        return Config.restore(stored.values | {"run_dir": os.path.abspath(run_dir)}, stored.implied)
    except ConfigError as error:
        path = Path(run_dir, CONFIG_NAME)
        raise ConfigError(f"{path}: {problem}" for problem in error.problems) from error


def write_config(run_dir: Path, config: Config) -> None:
    # run.json goes first: it is what marks the folder as ours.
    if not (run_dir / RUN_NAME).exists():
        write_record(run_dir / RUN_NAME, {"working_directory": os.getcwd()})
    hide_stored_variables(run_dir)
    _write_values(run_dir, config.model_dump(mode="json"))
    # With their values, so that a key that is later edited in config.yaml counts as typed.
    write_record(run_dir / IMPLIED_NAME, {"keys": config.implied})


def _write_values(run_dir: Path, values: dict[str, Any]) -> None:
    write_private_variables(run_dir, values["env"])
    # libyaml takes a third of the time, but escapes some letters and refuses undecodable paths.
    is_ascii = json.dumps(values, ensure_ascii=False).isascii()
    dumper = yaml.CSafeDumper if is_ascii and yaml.__with_libyaml__ else yaml.SafeDumper
    shown = with_hidden_variables(values)
    text = yaml.dump(shown, Dumper=dumper, sort_keys=False, allow_unicode=True)
    write_atomically(run_dir / CONFIG_NAME, text)


def hide_stored_variables(run_dir: Path) -> bool:
    """Takes the private values of `env` out of a run that was stored with them in its files.

    True if it did, and then the run's report is gone until it is written again.
    """
    try:
        written = read_config_values(run_dir)
    except UserError:
        return False
    if not isinstance(written.get("env"), dict) or not private_variables(written["env"]):
        return False
    for folder in checkpoint_folders(run_dir):
        with suppress(DamagedCheckpointError):
            write_manifest(folder, read_manifest(folder))
    (run_dir / "report.html").unlink(missing_ok=True)
    _write_values(run_dir, with_private_variables(written, run_dir))
    return True


def read_summary(run_dir: Path | str) -> dict[str, Any]:
    """Empty while the run is going on, and after it has failed."""
    return read_record(Path(run_dir, SUMMARY_NAME)) or {}


def make_folder(run_dir: str | None) -> Path:
    """The folder of that name, or a new one under runs/ that is named for the time."""
    try:
        if run_dir is not None:
            Path(run_dir).mkdir(parents=True, exist_ok=True)
            return Path(os.path.abspath(run_dir))
        Path("runs").mkdir(exist_ok=True)
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        folder, attempts = Path("runs", stamp), count(2)
        while True:
            with suppress(FileExistsError):
                folder.mkdir()
                return folder.absolute()
            folder = Path("runs", f"{stamp}_{next(attempts)}")
    except OSError as error:
        raise UserError(f"run_dir: cannot make {run_dir or 'runs'}: {error.strerror}") from error
    except UnicodeError as error:
        raise UserError(f"run_dir: this locale cannot name {run_dir}. Set PYTHONUTF8=1") from error


@contextmanager
def locked(path: Path, wait_seconds: float = 1.0) -> Iterator[None]:
    """Hold the lock file `path`. The kernel lets go of it however this process ends."""
    try:
        file = path.open("a+", encoding="utf-8")
    except OSError as error:
        raise UserError(f"run_dir: cannot write in {path.parent}: {error.strerror}") from error
    with file:
        _acquire(file, path, time.monotonic() + wait_seconds)
        _held_locks.add(file)
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {os.uname().nodename}")
            file.flush()
            yield
        finally:
            _held_locks.discard(file)


def _acquire(file: TextIO, path: Path, deadline: float) -> None:
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                holder = path.read_text(errors="replace") or "another process"
                raise UserError(
                    f"run_dir: {path.parent} is in use by {holder}. "
                    "Wait for that run, or pick another run_dir"
                ) from None
            time.sleep(0.05)
        except OSError as error:
            log.warning(
                "%s cannot be locked (%s). Make sure that only one run uses this folder.",
                path,
                error,
            )
            return


def _drop_locks_in_fork() -> None:
    # A loader worker that outlives a killed run must not keep its folder locked.
    for file in _held_locks:
        file.close()
    _held_locks.clear()


os.register_at_fork(after_in_child=_drop_locks_in_fork)
