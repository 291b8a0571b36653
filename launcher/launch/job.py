"""What a parent hands to its ranks, and what they hand back, as files in a scratch folder."""

import json
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from launcher.checkpoint.provenance import own_command
from launcher.errors import ConfigError, StoppedError, TrainingError, UserError, first_line
from launcher.files.atomic import write_atomically
from launcher.out_of_memory import exhausted_memory
from launcher.schema import Config

# How gloo, NCCL, HCCL and the rendezvous store say that the other side is gone.
LOST_CONTACT = re.compile(
    r"Connection (closed|reset|refused|was likely closed)|Broken pipe|Socket closed|Read error"
    r"|Timed out (waiting|after)|wait timeout|failed to recv|remote process exited"
    r"|communicator was aborted|Application timeout",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Job:
    values: dict[str, Any]
    # `Config.implied`, for the rank that writes the run's folder.
    implied: dict[str, Any] = field(default_factory=dict)
    # With several parents none can own the run's folder, so rank 0 does.
    rank_opens_folder: bool = False
    # Set for `eval`: the checkpoint, and which of its weights.
    checkpoint: str | None = None
    weights: str = "raw"
    started_at: float = field(default_factory=time.time)
    log_level: int = 20
    # Whether data and weights are prepared before any rank starts.
    has_preflight: bool = False
    command: list[str] = field(default_factory=own_command)

    @classmethod
    def of(cls, config: Config, **details: Any) -> Self:
        job = cls(config.model_dump(mode="json"), config.implied, **details)
        vars(job)["config"] = config
        return job

    @cached_property
    def config(self) -> Config:
        """A process that has read the job validates it, once."""
        return Config.restore(self.values, self.implied)

    def write(self, scratch: Path) -> None:
        publish(scratch / "job.json", asdict(self))

    @classmethod
    def read(cls, scratch: Path) -> Self:
        return cls(**json.loads((scratch / "job.json").read_bytes()))


@dataclass(frozen=True)
class Failure:
    # "user", "training", "stopped", or "contact" for the mere echo of another rank's failure.
    kind: str
    lines: list[str]
    time: float = field(default_factory=time.time)

    @classmethod
    def of(
        cls,
        error: BaseException,
        rank: str | None,
        advise: Callable[[str], str] = lambda memory: "",
    ) -> Self:
        """`rank` is None in a run of one rank. `advise` is told which memory has run out."""
        who = "the run" if rank is None else f"rank {rank}"
        if isinstance(error, StoppedError):
            return cls("stopped", [str(error.number)])
        if isinstance(error, ConfigError):
            return cls("user", error.problems)
        if isinstance(error, UserError | TrainingError):
            return cls("user" if isinstance(error, UserError) else "training", [str(error)])
        if memory := exhausted_memory(error):
            said = first_line(error)[:300]
            message = f"{who} ran out of {memory} memory ({said}).\n{advise(memory)}"
            return cls("training", [message.rstrip()])
        details = "".join(traceback.format_exception(error)).rstrip()
        from_torch = isinstance(error, RuntimeError) and LOST_CONTACT.search(str(error))
        if rank is not None and from_torch:
            message = (
                f"rank {rank} lost contact with another rank or node, which has failed, was "
                "stopped or took longer than parallel.timeout_minutes. See that node's output. "
                "Starting all nodes again resumes from the last checkpoint.\n"
                f"({str(error).splitlines()[0][:300]})"
            )
            return cls("contact", [message])
        return cls("training", [f"{who} failed:\n{details}"])

    def as_error(self) -> UserError | TrainingError | StoppedError:
        if self.kind == "stopped":
            return StoppedError(int(self.lines[0]))
        if self.kind != "user":
            return TrainingError(self.lines[0])
        return ConfigError(self.lines) if len(self.lines) > 1 else UserError(self.lines[0])


def publish(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value))


def published(scratch: Path, kind: str) -> dict[str, Any]:
    """What each local rank has published as "pid", "result" or "failure"."""
    paths = sorted(scratch.glob(f"*.{kind}.json"))
    return {path.name.partition(".")[0]: json.loads(path.read_bytes()) for path in paths}
