"""What the starts of one command have in common, and the run's record of its restarts. No torch."""

import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from launcher.checkpoint.run_folder import read_record, write_record
from launcher.options.traits import ONE_START
from launcher.options.values import get_key, with_keys
from launcher.schema import Config, config_keys
from launcher.store.manifest import Manifest

RESTARTS_NAME = "restarts.json"
# A checkpoint with other values for these was saved by another command.
ORIGIN = ("checkpoint.branch_from", "dataset.path", "dataset.val_path")


@dataclass(frozen=True)
class Restart:
    time: str
    # The step in which, or after which, the ranks failed. None if they had not begun to train.
    step: int | None
    # That of the newest checkpoint, or 0.
    saved_step: int
    cause: str


@dataclass(frozen=True)
class History:
    """Each restart inherits it. A node that returns has none, and takes that of the others."""

    # Tells this command's notes in the run's folder from those of earlier commands.
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The time limit counts from here.
    started_at: float = field(default_factory=time.time)
    run_dir: str | None = None
    # Whether Slurm or torchrun has run this command before.
    is_repeated: bool = False
    # The steps that were done when the command first began to train.
    first_step: int | None = None
    # Of its slowest step.
    seconds_per_row: float = 0.0
    restarts: tuple[Restart, ...] = ()

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        restarts = tuple(Restart(**each) for each in fields["restarts"])
        return replace(cls(**fields), restarts=restarts)

    @property
    def is_unattended(self) -> bool:
        """Whether this start is an automatic one, of a command that has run before."""
        return self.is_repeated or self.first_step is not None

    def for_start_from(self, manifest: Manifest | None, config: Config) -> Config:
        """`config`, with the keys that are meant for one start reset if they have done their work.

        That is so if this command has itself saved the checkpoint.
        """
        if manifest is None:
            return config
        is_own = self.first_step is not None and manifest.step > self.first_step
        values = config.model_dump(mode="json")
        # The command that saved it may have had the same keys, for an earlier change.
        may_be_own = all(get_key(manifest.config, key) == get_key(values, key) for key in ORIGIN)
        if not (is_own or (self.is_repeated and may_be_own)):
            return config
        spent = {
            name: key.default
            for name, key in config_keys(values).items()
            if key.has(ONE_START)
            if get_key(manifest.config, name) == get_key(values, name) != key.default
        }
        return Config.restore(with_keys(values, spent), config.implied) if spent else config


def recorded_restarts(run_dir: Path) -> list[dict[str, Any]]:
    """Those of all the commands that have trained this run."""
    return list((read_record(run_dir / RESTARTS_NAME) or {}).get("restarts", []))


def record_restarts(run_dir: Path, history: History) -> None:
    recorded = recorded_restarts(run_dir)
    if new := [each for each in map(asdict, history.restarts) if each not in recorded]:
        write_record(run_dir / RESTARTS_NAME, {"restarts": recorded + new})
