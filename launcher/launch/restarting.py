"""Starts the ranks again after one has died or hung, and decides when that is of no use.

Each start gets a new elastic agent. The agent's own restarts would retry any error, count on each
node alone, and end with the node that keeps their store.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from launcher.checkpoint.restarts import History, Restart
from launcher.checkpoint.run_folder import read_summary
from launcher.launch import notes
from launcher.launch.job import Failure, Job
from launcher.launch.messages import note_in_log
from launcher.launch.mirroring import require_last_copy
from launcher.launch.processes import StopSignals
from launcher.launch.supervisor import supervise
from launcher.schema import Config
from launcher.store.manifest import (
    DamagedCheckpointError,
    checkpoint_folders,
    read_manifest,
    step_in_name,
)

# How long a node that has only lost contact waits for another to say why.
CAUSE_SECONDS = 2.0

log = logging.getLogger(__name__)


def run_with_restarts(
    job: Job, variables: Mapping[str, str], local_ranks: int | None, signals: StopSignals
) -> dict[str, Any]:
    """The ranks' result. `local_ranks` is None for one rank that needs no elastic agent."""
    config = job.config
    while True:
        outcome, history = supervise(job, variables, local_ranks, signals, _news)
        if not isinstance(outcome, Failure):
            return outcome
        if not job.may_restart:
            raise outcome.as_error()
        if outcome.is_passing and (summary := _summary_of_ended_run(history)):
            if job.rank_opens_folder:
                require_last_copy(config, summary, outcome.lines[0])
            return summary
        failure = _best_cause(outcome, history) if job.rank_opens_folder else outcome
        decision = _decide(failure, history, config, signals)
        if isinstance(decision, Failure):
            if job.rank_opens_folder:
                notes.post(history, decision, gives_up=True)
            raise decision.as_error()
        if job.rank_opens_folder:
            notes.post(history, failure, gives_up=False)
        job = replace(job, history=replace(history, restarts=(*history.restarts, decision)))
        _announce(job.history, config, failure)


def _news(history: History, has_joined: bool) -> Failure | None:
    """What ends this start from outside, while it runs."""
    if has_joined:
        return notes.reason_to_give_up(history) or notes.reason_to_restart(history)
    if _summary_of_ended_run(history):
        return Failure("contact", ["the other nodes have ended the run"])
    return notes.reason_to_give_up(history)


def _summary_of_ended_run(history: History) -> dict[str, Any] | None:
    """A rank may die after the run's last save. Training removes any earlier summary."""
    if history.run_dir is None or history.first_step is None:
        return None
    summary = read_summary(history.run_dir)
    has_ended = summary.get("status") in ("finished", "stopped")
    return summary | {"run_dir": history.run_dir} if has_ended else None


def _best_cause(own: Failure, history: History) -> Failure:
    if not own.is_passing or history.run_dir is None:
        return own
    deadline = time.monotonic() + CAUSE_SECONDS
    while not (told := notes.reason_to_give_up(history)) and own.kind == "contact":
        if (told := notes.reason_to_restart(history)) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    return told or own


def _decide(
    failure: Failure, history: History, config: Config, signals: StopSignals
) -> Restart | Failure:
    """The restart, or the failure with which the command ends."""
    # Nodes that have not yet opened the run's folder have no way to agree.
    if not failure.is_passing or history.run_dir is None or not Path(history.run_dir).exists():
        return failure
    saved_step = next(map(step_in_name, checkpoint_folders(Path(history.run_dir))), None) or 0
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    restart = Restart(now, failure.step, saved_step, str(failure.as_error()))
    if objection := _objection(restart, history, config, signals):
        said = f"{failure.lines[0].rstrip('.')}.\n{objection}"
        return replace(failure, kind="training", lines=[said])
    return restart


def _objection(
    restart: Restart, history: History, config: Config, signals: StopSignals
) -> str | None:
    """Why the ranks are not started again, though what ended them may pass."""
    if signals.first() is not None:
        return "The run was asked to stop, so it is not restarted."
    has_saved = history.first_step not in (None, restart.saved_step)
    if has_saved and _is_planned_stop(Path(str(history.run_dir)), restart.saved_step):
        return (
            f"The run is saved at step {restart.saved_step}, where it was to stop, so it is not "
            "restarted."
        )
    if restart.step is not None and restart.step in (each.step for each in history.restarts):
        return (
            f"That is the second failure at step {restart.step}, so the run is not restarted. If "
            "its batch is the cause, skip it with train.skip_steps."
        )
    if (count := _in_a_row(history, restart.saved_step)) >= config.train.max_restarts:
        return (
            f"{count} restart(s) have brought no new checkpoint, which is the limit "
            "(train.max_restarts)."
        )
    return None


def _is_planned_stop(run_dir: Path, step: int) -> bool:
    with suppress(DamagedCheckpointError):
        manifest = read_manifest(run_dir / "checkpoints" / f"step_{step}")
        return bool(manifest.progress.get("is_planned_stop"))
    return False


def _in_a_row(history: History, saved_step: int) -> int:
    return sum(each.saved_step == saved_step for each in history.restarts)


def _announce(history: History, config: Config, failure: Failure) -> None:
    restart = history.restarts[-1]
    start = f"the checkpoint of step {restart.saved_step}" if restart.saved_step else "the start"
    count = f"{_in_a_row(history, restart.saved_step)} of at most {config.train.max_restarts}"
    message = f"{restart.cause.rstrip('.')}.\nRestarting from {start} ({count} in a row)."
    log.warning("%s", message)
    if failure.node is None:
        note_in_log(Path(str(history.run_dir)), message)
