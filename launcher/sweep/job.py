"""Runs one job of a sweep, wherever Hydra's launcher has put it."""

import logging
import math
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from launcher.checkpoint.run_folder import locked
from launcher.errors import StoppedError, TrainingError, UserError
from launcher.launch.cluster import find_placement, placed_config
from launcher.launch.processes import STOP_SIGNALS, StopSignals
from launcher.launch.start import train
from launcher.report.comparing.cross_entropy import by_cross_entropy, may_differ_in_distillation
from launcher.report.ranking import objective
from launcher.report.runs import read_run
from launcher.schema import Config
from launcher.sweep.fairness import refuse_other_start
from launcher.sweep.folder import SweepFolder
from launcher.sweep.mirrors import with_own_mirror

log = logging.getLogger(__name__)


def _requeue_signal() -> int | None:
    """The signal by which submitit learns of the time limit, or of preemption."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    return int(getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")))


def run_job(
    sweep: SweepFolder, number: int, config: Config, in_sweep_process: bool, starts_warm: bool
) -> float:
    """A failure is recorded and not raised, so that the other jobs still run."""
    requeue = _requeue_signal()
    signals = StopSignals(filter(None, {*STOP_SIGNALS, requeue}), sweep.asked_to_stop)
    config = config.model_copy(update={"run_dir": str(sweep.folder_of(number))})
    config = with_own_mirror(config, sweep.swept_keys)
    summary: dict[str, Any] = {}
    try:
        with signals, _alone(sweep, number):
            if signals.first() is None:
                refuse_other_start(sweep, config)
                summary = train(placed_config(config), signals, starts_warm)
    except (UserError, TrainingError) as error:
        log.error("job %d failed: %s", number, error)
        placement = find_placement()
        if placement is None or placement.is_first:
            sweep.record_failure(number, str(error), 2 if isinstance(error, UserError) else 1)
    except StoppedError:
        pass
    if requeue is not None and summary.get("status") != "finished":
        _hand_back_to_submitit(signals, requeue)
    elif in_sweep_process:
        for received in signals.received:
            signal.raise_signal(received)
    if summary and may_differ_in_distillation(sweep.swept_keys):
        summary = by_cross_entropy(read_run(sweep.folder_of(number))).summary
    return objective(summary)


def _alone(sweep: SweepFolder, number: int) -> AbstractContextManager[None]:
    """A sweeper may propose one config twice at once. The second waits, and finds it finished."""
    if find_placement() is not None:
        return nullcontext()
    return locked(sweep.path / f".job-{number}.lock", wait_seconds=math.inf)


def _hand_back_to_submitit(signals: StopSignals, requeue: int) -> None:
    """Now that the checkpoint is written, let the job be requeued."""
    if requeue in signals.received:
        # submitit's own handler requeues the job from its first task, and exits.
        signal.raise_signal(requeue)
        sys.exit(0)
    if signal.SIGTERM in signals.received and os.environ.get("SUBMITIT_EXECUTOR") == "slurm":
        # A result would tell the sweep that a preempted job is over, though Slurm requeues it.
        sys.exit(128 + signal.SIGTERM)
