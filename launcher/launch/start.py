"""Starts a run or an evaluation: in this process, in fresh ones, or as one rank of many."""

import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from launcher.checkpoint.restarts import History
from launcher.devices import guess_device
from launcher.errors import StoppedError, TrainingError, UserError
from launcher.launch.cluster import find_placement, is_repeated_command, placed_config
from launcher.launch.job import Failure, Job
from launcher.launch.keys import defined_by_caller, with_absolute_paths
from launcher.launch.messages import note_in_log, show_error, stopping_notice
from launcher.launch.notebook import train_here
from launcher.launch.preflight import preflight
from launcher.launch.processes import STOP_SIGNALS, StopSignals, end_with_parent, rank_variables
from launcher.launch.resuming import open_run
from launcher.schema import Config

log = logging.getLogger(__name__)


def exit_status(summary: dict[str, Any]) -> int:
    return 128 + summary["signal"] if summary.get("signal") else 0


def train_from_command(config: Config) -> int:
    try:
        return exit_status(train(config))
    except StoppedError as error:
        log.warning("Stopped without saving.")
        return 128 + error.number


def run(config: Config) -> dict[str, Any]:
    """Train in fresh processes, and return the run's summary with its `run_dir`.

    Raises UserError for a wrong config or wrong data, and TrainingError for any other failure.
    """
    if not isinstance(config, Config):
        raise TypeError(f"launcher.run takes a launcher.Config, not a {type(config).__name__}")
    if defined_by_caller(config):
        return train_here(placed_config(config))
    signals = StopSignals()
    try:
        with signals:
            return train(placed_config(config), signals)
    except StoppedError as error:
        raise TrainingError(f"stopped by signal {error.number} without saving") from None
    finally:
        if signals.received:
            # The run is saved. Now the signal does to the caller what it was meant to.
            signal.raise_signal(signals.received[0])


def train(
    config: Config, signals: StopSignals | None = None, starts_warm: bool = False
) -> dict[str, Any]:
    """With `signals`, which the caller has entered, the ranks are always fresh processes."""
    history = History(is_repeated=is_repeated_command())
    for warning in config.warnings:
        log.warning("%s", warning)
    placement = find_placement()
    is_one_rank_of_many = placement is not None and placement.rank_variables
    if config.parallel.nnodes > 1 or is_one_rank_of_many:
        return _execute(config, signals, rank_opens_folder=True, history=history)
    with open_run(with_absolute_paths(config)) as opened:
        history = replace(history, run_dir=opened.config.run_dir)
        try:
            return opened.finished or _execute(
                opened.config, signals, history=history, starts_warm=starts_warm
            )
        except TrainingError as error:
            note_in_log(Path(str(opened.config.run_dir)), str(error))
            raise


def evaluate(config: Config, checkpoint: Path, weights: str) -> dict[str, Any]:
    return _execute(config, None, checkpoint=str(checkpoint), weights=weights)


def _execute(config: Config, signals: StopSignals | None, **details: Any) -> dict[str, Any]:
    level = min(logging.getLogger("launcher").level or logging.INFO, logging.ERROR)
    placement = find_placement()
    variables = dict(placement.rank_variables) if placement is not None else {}
    needs_agent = config.parallel.world_size > 1 and not variables
    # With several parents, each would be ready at another time, and the first would give up on the
    # rendezvous. So their ranks meet first, and prepare before they build a model.
    details["has_preflight"] = not variables and config.parallel.nnodes == 1
    details["may_restart"] = "checkpoint" not in details and _may_restart(config, signals)
    job = Job.of(config, log_level=level, **details)
    variables.update(rank_variables(config, {**os.environ, **variables}))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent(os.getppid())
    # Some variables are only read as a process starts, or as torch is imported.
    needs_parent = signals is not None or needs_agent or job.may_restart
    if not (needs_parent or config.env or "torch" in sys.modules):
        os.environ.update(variables)
        if (failure := preflight(job)) is not None:
            raise failure.as_error()
        return _in_this_process(job)
    if needs_agent and config.parallel.nnodes > 1:
        _announce_rendezvous(config)
    from launcher.launch.restarting import run_with_restarts

    with ExitStack() as stack:
        signals = signals or stack.enter_context(StopSignals())
        local_ranks = config.parallel.nproc if needs_agent else None
        return run_with_restarts(job, variables, local_ranks, signals)


def _may_restart(config: Config, signals: StopSignals | None) -> bool:
    if config.train.max_restarts == 0:
        return False
    placement, is_typed = find_placement(), "train.max_restarts" not in config.implied
    if placement is not None and placement.started_by == "torchrun":
        if is_typed:
            log.warning("train.max_restarts: under torchrun, give its own --max-restarts instead.")
        return False
    # A rehearsal stays in the command's own process, where debuggers and profilers find it.
    is_rehearsal = config.parallel.world_size == 1 and guess_device(config.train.device) == "cpu"
    return is_typed or signals is not None or not is_rehearsal


def _announce_rendezvous(config: Config) -> None:
    parallel = config.parallel
    if parallel.master_addr is None:
        raise UserError(
            f"parallel.master_addr: {parallel.nnodes} nodes need the address of node 0. "
            "Give it on every node, or start them through Slurm"
        )
    log.info("Waiting for %d nodes to meet at %s.", parallel.nnodes, parallel.master_addr)


def _in_this_process(job: Job) -> dict[str, Any]:
    from launcher.launch.rank import exit_now, run_rank
    from launcher.train.ranks.stopping import StopRequest

    stop = StopRequest()

    def on_signal(number: int, _frame: FrameType | None) -> None:
        # The interrupted code may be inside print, so these write past Python's buffers.
        if stop.signal is None:
            stop.signal = number
            if os.environ.get("LOCAL_RANK", "0") == "0":
                _write_now(stopping_notice(number))
        elif number == signal.SIGINT:
            _write_now("Warning: Stopped without saving.")
            os._exit(128 + stop.signal)

    for number in STOP_SIGNALS if job.checkpoint is None else ():
        signal.signal(number, on_signal)
    log_level = job.log_level if os.environ.get("RANK", "0") == "0" else logging.ERROR
    logging.getLogger("launcher").setLevel(log_level)

    def fail(failure: Failure) -> NoReturn:
        if not job.rank_opens_folder and os.environ.get("WORLD_SIZE", "1") == "1":
            raise failure.as_error() from None
        if isinstance(error := failure.as_error(), StoppedError):
            log.warning("Stopped without saving.")
            exit_now(128 + error.number)
        if failure.kind == "contact":
            # Let the rank that caused it speak first.
            time.sleep(1)
        show_error(error)
        exit_now(2 if failure.kind == "user" else 1)

    return run_rank(job, stop, fail)


def _write_now(line: str) -> None:
    with suppress(OSError):
        os.write(2, (("\n" if os.isatty(2) else "") + line + "\n").encode())
