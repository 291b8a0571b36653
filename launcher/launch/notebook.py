"""Trains in the caller's own process, because no other can import what a notebook defines."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from launcher.errors import UserError
from launcher.launch.job import Failure, Job
from launcher.launch.keys import defined_by_caller, with_absolute_paths
from launcher.launch.messages import log_to_terminal
from launcher.launch.preflight import preflight
from launcher.launch.processes import StopSignals, rank_variables
from launcher.launch.resuming import open_run
from launcher.schema import Config
from launcher.train.ranks.stopping import StopRequest

log = logging.getLogger(__name__)


class _CellSignals(StopSignals):
    """The first signal asks the loop to save and stop. A second Ctrl-C unwinds it at once."""

    def __init__(self, stop: StopRequest) -> None:
        super().__init__()
        self._stop = stop

    def _record(self, number: int, frame: Any) -> None:
        super()._record(number, frame)
        self._stop.signal = self.received[0]
        if self.is_urgent():
            raise KeyboardInterrupt


@contextmanager
def _with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def train_here(config: Config) -> dict[str, Any]:
    if config.parallel.world_size > 1:
        raise UserError(
            f"{defined_by_caller(config)[0]}: other ranks cannot import what this notebook or "
            "script defines. Move it into a module, or train on one rank"
        )
    from launcher.launch.rank import run_rank

    def fail(failure: Failure) -> NoReturn:
        raise failure.as_error() from None

    log_to_terminal(logging.getLogger("launcher").level or None)
    for warning in config.warnings:
        log.warning("%s", warning)
    with ExitStack() as stack:
        signals = stack.enter_context(_CellSignals(stop := StopRequest()))
        opened = stack.enter_context(open_run(with_absolute_paths(config)))
        if (summary := opened.finished) is None:
            stack.enter_context(_with_variables(rank_variables(config, os.environ)))
            job = Job.of(opened.config, has_preflight=True)
            if (failure := preflight(job)) is not None:
                fail(failure)
            summary = run_rank(job, stop, fail)
    if signals.received:
        # The run is saved. Now the signal does to the caller what it was meant to.
        signal.raise_signal(signals.received[0])
    return summary
