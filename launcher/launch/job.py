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
from launcher.checkpoint.restarts import History
from launcher.errors import (
    ConfigError,
    LostProcessError,
    StoppedError,
    TrainingError,
    UserError,
    first_line,
)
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
# torch's errors for a fault of the device or the network. By name, as the parent has no torch.
HARDWARE_ERRORS = ("AcceleratorError", "DistBackendError", "DistNetworkError", "DistStoreError")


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
    history: History = field(default_factory=History)
    # Whether the parent starts the ranks again after one has died or hung.
    may_restart: bool = False
    # Whether its processes are forked from a server that has done their imports.
    starts_warm: bool = False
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
        fields = json.loads((scratch / "job.json").read_bytes())
        return cls(**fields | {"history": History.from_json(fields["history"])})


@dataclass(frozen=True)
class Failure:
    # "user", "training", "stopped", "lost" for a process that died or hung, or "contact" for the
    # mere echo of another rank's failure.
    kind: str
    lines: list[str]
    time: float = field(default_factory=time.time)
    # The latest step that had begun. The parent fills it in.
    step: int | None = None
    # The host that told of it, if that is another parent's.
    node: str | None = None

    @property
    def is_passing(self) -> bool:
        """Whether a new start may well get further."""
        return self.kind in ("lost", "contact")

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
        if isinstance(error, LostProcessError):
            return cls("lost", [str(error)])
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
                "stopped or took longer than parallel.timeout_minutes. See that node's output.\n"
                f"({str(error).splitlines()[0][:300]})"
            )
            return cls("contact", [message])
        # A failed assertion in a kernel is the code's fault, or the data's.
        is_hardware = type(error).__name__ in HARDWARE_ERRORS and "assert" not in first_line(error)
        return cls("lost" if is_hardware else "training", [f"{who} failed:\n{details}"])

    def as_error(self) -> UserError | TrainingError | StoppedError:
        if self.kind == "stopped":
            return StoppedError(int(self.lines[0]))
        lines = [f"on {self.node}: {line}" if self.node else line for line in self.lines]
        if self.kind != "user":
            return TrainingError(lines[0])
        return ConfigError(lines) if len(lines) > 1 else UserError(lines[0])


def publish(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value))


def published(scratch: Path, kind: str) -> dict[str, Any]:
    """What each local rank has published as "pid", "history", "result" or "failure"."""
    paths = sorted(scratch.glob(f"*.{kind}.json"))
    return {path.name.partition(".")[0]: json.loads(path.read_bytes()) for path in paths}
