"""Callbacks that copy the lines of metrics.jsonl to TensorBoard, W&B, MLflow and SwanLab."""

import json
import logging
import os
import re
import time
import uuid
from importlib import import_module
from typing import Any, ClassVar

from launcher.errors import UserError, first_line
from launcher.files.atomic import write_atomically
from launcher.options.logging import LoggingOptions
from launcher.options.values import flatten
from launcher.train.callbacks.base import Callback, Training

PROJECT = "megatron-launcher"

log = logging.getLogger(__name__)


def _imported(package: str, module: str = "") -> Any:
    try:
        return import_module(package + module)
    except ImportError as error:
        raise UserError(f"logging.{package}: {error}. Install it: pip install {package}") from error


def _scalars(training: Training) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in training.metrics.items()
        if key != "step" and isinstance(value, int | float)
    }


def _settings(training: Training) -> dict[str, Any]:
    # Variables often hold credentials.
    return training.config.model_dump(mode="json", exclude={"env"})


def _run_name(training: Training) -> str:
    return "/".join(training.folder.resolve().parts[-2:])


class TensorBoard(Callback):
    def on_start(self, training: Training) -> None:
        self._events = _imported("tensorboard", ".compat.proto.event_pb2")
        writing = _imported("tensorboard", ".summary.writer.event_file_writer")
        folder = str(training.folder / "tensorboard")
        self._writer = writing.EventFileWriter(folder, max_queue_size=1000, flush_secs=10)
        # This makes readers drop what an earlier attempt wrote past its checkpoint.
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        next_step = training.step + 1 if training.step else 0
        event = self._events.Event(wall_time=time.time(), step=next_step, session_log=restart)
        self._writer.add_event(event)

    def on_record(self, training: Training) -> None:
        event = self._events.Event(wall_time=time.time(), step=training.step)
        for key, value in _scalars(training).items():
            event.summary.value.add(tag=key, simple_value=value)
        self._writer.add_event(event)

    def state_dict(self) -> dict[str, Any]:
        # No checkpoint may be ahead of the events.
        self._writer.flush()
        return {}

    def close(self) -> None:
        self._writer.close()


class _Service(Callback):
    """One run of a service for each run folder. None can take a step back, so none gets one twice.

    Its id is in a file and not in the checkpoint, so that a branch gets a run of its own.
    """

    name: ClassVar[str]
    _id: str | None = None
    _sent_step = -1

    def on_start(self, training: Training) -> None:
        self._path = training.folder / f"{self.name}.json"
        if training.step and self._path.exists():
            try:
                saved = json.loads(self._path.read_bytes())
                self._id = saved["id"]
                self._sent_step = max(saved["sent_step"], training.furthest_step)
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(
                    f"{self._path}: damaged. Delete it to go on in a new run of {self.name}."
                ) from error
        self._connect(_imported(self.name), training)
        self.state_dict()

    def on_record(self, training: Training) -> None:
        if training.step > self._sent_step:
            self._sent_step = training.step
            self._send(_scalars(training), training.step)

    def state_dict(self) -> dict[str, Any]:
        saved = {"format_version": 1, "id": self._id, "sent_step": self._sent_step}
        write_atomically(self._path, json.dumps(saved))
        return {}

    def _connect(self, package: Any, training: Training) -> None:
        """Goes on with the run `_id`, or makes one and sets that."""
        raise NotImplementedError

    def _send(self, scalars: dict[str, float], step: int) -> None:
        raise NotImplementedError


class WeightsAndBiases(_Service):
    name = "wandb"

    def _connect(self, package: Any, training: Training) -> None:
        self._id = self._id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        try:
            self._run = package.init(
                id=self._id,
                resume=None if offline else "allow",
                project=os.environ.get("WANDB_PROJECT") or PROJECT,
                name=os.environ.get("WANDB_NAME") or _run_name(training),
                dir=str(training.folder),
                config=_settings(training),
                allow_val_change=True,
                settings=package.Settings(console="off", quiet=True),
            )
        except package.errors.Error as error:
            raise UserError(
                f"logging.wandb: {error}\nRun `wandb login`, or set env.WANDB_MODE=offline."
            ) from error
        if self._run.resumed:
            # The server knows what reached it, which after a crash is less than we sent.
            self._sent_step = self._run.starting_step - 1

    def _send(self, scalars: dict[str, float], step: int) -> None:
        self._run.log(scalars, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


class MLflow(_Service):
    name = "mlflow"
    _status = "FAILED"

    def _connect(self, package: Any, training: Training) -> None:
        self._mlflow = package
        try:
            if self._id is not None:
                package.start_run(self._id)
                return
            if not os.environ.get("MLFLOW_EXPERIMENT_ID"):
                package.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT)
            self._id = package.start_run(run_name=_run_name(training)).info.run_id
            # MLflow never lets a parameter change, so a resume sends none.
            settings = flatten(_settings(training))
            package.log_params({_mlflow_key(key): value for key, value in settings.items()})
        except package.MlflowException as error:
            raise UserError(f"logging.mlflow: {first_line(error)}") from error

    def _send(self, scalars: dict[str, float], step: int) -> None:
        named = {_mlflow_key(key): value for key, value in scalars.items()}
        self._mlflow.log_metrics(named, step=step, synchronous=False)

    def on_end(self, training: Training) -> None:
        self._status = "FINISHED" if training.is_finished else "KILLED"

    def close(self) -> None:
        try:
            self._mlflow.flush_async_logging()
            self._mlflow.end_run(self._status)
        except self._mlflow.MlflowException as error:
            log.warning("logging.mlflow: its run could not be ended: %s", first_line(error))


def _mlflow_key(key: str) -> str:
    """MLflow refuses a whole batch for one key that is no plain, normalised path."""
    parts = [re.sub(r"[^\w.\- ]", "_", part).strip(". ") for part in key.split("/")]
    return "/".join(filter(None, parts))[:250]


class SwanLab(_Service):
    name = "swanlab"

    def _connect(self, package: Any, training: Training) -> None:
        self._id = self._id or os.environ.get("SWANLAB_RUN_ID") or uuid.uuid4().hex[:21]
        # It would send the command line and git's remote, and either may hold a secret.
        probe = {"runtime": False, "git": False}
        try:
            self._run = package.init(
                id=self._id,
                resume="allow",
                project=os.environ.get("SWANLAB_PROJ_NAME") or PROJECT,
                name=os.environ.get("SWANLAB_EXP_NAME") or _run_name(training),
                log_dir=str(training.folder / "swanlog"),
                config=_settings(training),
                settings=package.Settings(
                    interactive=False, probe=probe, terminal={"proxy_type": "none"}
                ),
            )
        except (RuntimeError, ValueError, package.exceptions.AuthenticationError) as error:
            raise UserError(
                f"logging.swanlab: {error}\nRun `swanlab login`, or set env.SWANLAB_MODE=offline."
            ) from error

    def _send(self, scalars: dict[str, float], step: int) -> None:
        self._run.log(scalars, step=step)

    def close(self) -> None:
        self._run.finish()


TRACKERS = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": MLflow,
    "swanlab": SwanLab,
}


def chosen_trackers(options: LoggingOptions) -> list[Callback]:
    return [TRACKERS[name]() for name in options.trackers]
