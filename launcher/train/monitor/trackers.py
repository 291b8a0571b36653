"""Copies of metrics.jsonl's lines for TensorBoard and Weights & Biases."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from launcher.errors import UserError
from launcher.files.atomic import write_atomically


def _missing_extra(name: str, error: ImportError) -> UserError:
    return UserError(f"logging.{name}: {error}. Install it: pip install {name}")


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in line.items()
        if key != "step" and isinstance(value, int | float)
    }


class TensorBoard:
    def __init__(self, run_dir: Path, first_step: int) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise _missing_extra("tensorboard", error) from error
        self._new_event = Event
        self._writer = EventFileWriter(
            str(run_dir / "tensorboard"), max_queue_size=1000, flush_secs=10
        )
        # This makes readers drop what an earlier attempt wrote past its checkpoint.
        restart = SessionLog(status=SessionLog.START)
        next_step = first_step + 1 if first_step else 0
        self._writer.add_event(Event(wall_time=time.time(), step=next_step, session_log=restart))

    def record(self, line: dict[str, Any]) -> None:
        event = self._new_event(wall_time=time.time(), step=line["step"])
        for key, value in _scalars(line).items():
            event.summary.value.add(tag=key, simple_value=value)
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """One W&B run for each run folder. W&B can't take a step back, so none is sent twice."""

    def __init__(
        self, run_dir: Path, settings: dict[str, Any], first_step: int, furthest_step: int
    ) -> None:
        try:
            import wandb
        except ImportError as error:
            raise _missing_extra("wandb", error) from error
        self._path = run_dir / "wandb.json"
        self._id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._sent_step = -1
        if first_step and self._path.exists():
            try:
                saved = json.loads(self._path.read_bytes())
                self._id, self._sent_step = saved["id"], max(saved["sent_step"], furthest_step)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{self._path}: damaged. Delete it to go on in a new W&B run."
                ) from error
        offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        try:
            self._run = wandb.init(
                id=self._id,
                resume=None if offline else "allow",
                project=os.environ.get("WANDB_PROJECT") or "megatron-launcher",
                name=os.environ.get("WANDB_NAME") or "/".join(run_dir.resolve().parts[-2:]),
                dir=str(run_dir),
                # Variables often hold credentials.
                config={key: value for key, value in settings.items() if key != "env"},
                allow_val_change=True,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.errors.Error as error:
            raise UserError(
                f"logging.wandb: {error}\nRun `wandb login`, or set env.WANDB_MODE=offline."
            ) from error
        if self._run.resumed:
            # The server knows what reached it, which after a crash is less than we sent.
            self._sent_step = self._run.starting_step - 1
        self.flush()

    def record(self, line: dict[str, Any]) -> None:
        if line["step"] > self._sent_step:
            self._sent_step = line["step"]
            self._run.log(_scalars(line), step=line["step"], commit=True)

    def flush(self) -> None:
        saved = {"format_version": 1, "id": self._id, "sent_step": self._sent_step}
        write_atomically(self._path, json.dumps(saved))

    def close(self) -> None:
        self._run.finish()
