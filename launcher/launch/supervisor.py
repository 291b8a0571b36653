"""Runs a job in fresh processes, passes stop signals on, and ends all ranks when one fails."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from launcher.checkpoint.restarts import History
from launcher.devices import guess_device
from launcher.launch.fork_server import AGENT, RANK, cold_command
from launcher.launch.hangs import HangWatch
from launcher.launch.job import Failure, Job, published
from launcher.launch.messages import stopping_notice
from launcher.launch.processes import PARENT_VARIABLE, STOP_SIGNALS, StopSignals
from launcher.launch.warm import WarmProcess
from launcher.out_of_memory import kills_for_memory
from launcher.train.ranks.pulse import Beat, read_beat

POLL_SECONDS = 0.05
# After a failure: how long the other ranks get to report a better cause, and then to be reaped.
GRACE_SECONDS = 1.0
EXIT_SECONDS = 5.0
# Between looks for a hung rank and for other nodes' news.
LOOK_SECONDS = 0.5

# Given the history, and whether this start's ranks have met, a failure elsewhere that ends it.
News = Callable[[History, bool], Failure | None]

log = logging.getLogger(__name__)


def supervise(
    job: Job,
    variables: Mapping[str, str],
    local_ranks: int | None,
    signals: StopSignals,
    news: News,
) -> tuple[dict[str, Any] | Failure, History]:
    """One start: the ranks' result or why there is none, and the history with what it has shown.

    `local_ranks` is None for one rank that needs no elastic agent.
    """
    with tempfile.TemporaryDirectory(prefix="launcher-", ignore_cleanup_errors=True) as folder:
        job.write(Path(folder))
        ranks = _Ranks(job, Path(folder), variables, local_ranks)
        try:
            outcome = ranks.wait(signals, news)
        finally:
            ranks.kill()
        if isinstance(outcome, Failure) and outcome.node is None:
            steps = (beat.step for beat in ranks.beats().values())
            outcome = replace(outcome, step=max(steps, default=None))
        return outcome, ranks.history()


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    """The ranks import what this process can: the launcher itself, and the user's plugins."""
    standard = tuple(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix))
    own = [os.path.abspath(path) for path in sys.path if not path.startswith(standard)]
    search = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), *own]))
    return {
        # c10d prints a stack of C++ frames for each connection that a failed rank drops.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        **os.environ,
        **variables,
        "PYTHONPATH": search,
        PARENT_VARIABLE: str(os.getpid()),
    }


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class _Ranks:
    def __init__(
        self, job: Job, scratch: Path, variables: Mapping[str, str], count: int | None
    ) -> None:
        self._job, self._hangs = job, HangWatch(job.values["parallel"]["timeout_minutes"] * 60)
        self._scratch, self._count, self._has_agent = scratch, count or 1, count is not None
        self._earlier_kills = kills_for_memory()
        self._started: dict[str, psutil.Process | None] = {}
        module, environment = AGENT if self._has_agent else RANK, _environment(variables)
        self._child: subprocess.Popen[bytes] | WarmProcess
        # Slurm signals every process of a job. SIGUSR2, submitit's, stays blocked in the ranks.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGUSR2))
        try:
            # In a session of their own the ranks hear Ctrl-C once, from us.
            if job.starts_warm:
                self._child = WarmProcess(module, scratch, job.config, environment)
            else:
                command = cold_command(module, scratch)
                self._child = subprocess.Popen(command, env=environment, start_new_session=True)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self, signals: StopSignals, news: News) -> dict[str, Any] | Failure:
        told: set[str] = set()
        can_save, next_look = self._job.checkpoint is None, 0.0
        while True:
            has_exited = self._child.poll() is not None
            self._find_started()
            # Liveness is read before the reports, so that a rank that just reported is not lost.
            gone = [n for n, p in self._started.items() if p is None or not _is_alive(p)]
            results = published(self._scratch, "result")
            silent = [name for name in gone if name not in results]
            if len(results) == self._count:
                self._wait_for_exit(EXIT_SECONDS * 6)
                # The agent stops its ranks when it fails, and they save.
                for failure in published(self._scratch, "failure").values():
                    log.warning("%s", failure["lines"][0])
                return dict(next(iter(results.values())))
            if has_exited or silent or published(self._scratch, "failure"):
                return self._cause(silent)
            if self._job.may_restart and time.monotonic() >= next_look:
                next_look = time.monotonic() + LOOK_SECONDS
                if (trouble := self._look_for_trouble(news)) is not None:
                    return self._cause([], trouble)
            if (number := signals.first()) is not None:
                if signals.is_urgent() or not can_save or not self._started:
                    return Failure("stopped", [str(number)])
                if not told:
                    log.info("%s%s", "\n" if os.isatty(2) else "", stopping_notice(number))
                for name, process in self._started.items():
                    if name not in told and process is not None:
                        told.add(name)
                        with suppress(psutil.Error):
                            process.send_signal(
                                number if number in STOP_SIGNALS else signal.SIGUSR1
                            )
            time.sleep(POLL_SECONDS)

    def _look_for_trouble(self, news: News) -> Failure | None:
        if hang := self._hangs.look(self._started, self.beats()):
            return Failure("lost", [f"{hang}, which is over parallel.timeout_minutes"])
        if self._job.rank_opens_folder:
            return news(self.history(), bool(published(self._scratch, "history")))
        return None

    def beats(self) -> dict[str, Beat]:
        found = {name: read_beat(self._scratch / f"{name}.pulse") for name in self._started}
        return {name: beat for name, beat in found.items() if beat is not None}

    def history(self) -> History:
        agreed = map(History.from_json, published(self._scratch, "history").values())
        history = next(agreed, self._job.history)
        for beat in self.beats().values():
            history = replace(
                history,
                first_step=beat.first_step if history.first_step is None else history.first_step,
                seconds_per_row=max(history.seconds_per_row, beat.seconds_per_row),
            )
        return history

    def _find_started(self) -> None:
        if len(self._started) < self._count:
            for name, pid in published(self._scratch, "pid").items():
                try:
                    self._started.setdefault(name, psutil.Process(pid))
                except psutil.NoSuchProcess:
                    self._started.setdefault(name, None)

    def _cause(self, silent: list[str], trouble: Failure | None = None) -> Failure:
        """`trouble` is what was found while the ranks still ran."""
        self._wait_for_exit(GRACE_SECONDS)
        if self._started and os.isatty(2):
            print(file=sys.stderr)  # Leave the progress bar's line.
        reports = {n: Failure(**f) for n, f in published(self._scratch, "failure").items()}
        self._kill_ranks()
        failures = sorted(reports.values(), key=lambda f: (f.kind == "contact", f.time))
        silent = [name for name in silent if name not in reports]
        if failures and not (failures[0].kind == "contact" and (silent or trouble)):
            return failures[0]
        if trouble is not None:
            return trouble
        self._wait_for_exit(EXIT_SECONDS)
        if late := published(self._scratch, "failure").get("agent"):
            return Failure(**late)
        statuses = published(self._scratch, "statuses").get("agent", {})
        name = next(iter(silent or statuses), None)
        status = statuses.get(name, self._child.returncode)
        who = "the ranks' starter" if name is None and self._has_agent else f"rank {name or 0}"
        # What ends the first start before any rank runs, as in preparing data, would end each.
        kind = "lost" if self._started or self._job.history.restarts else "training"
        if status is None or status >= 0:
            return Failure(kind, [f"{who} ended without a result (exit status {status})"])
        message = f"{who} was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL and kills_for_memory() == self._earlier_kills is not None:
            message += ", but not by the system's out-of-memory killer"
        elif status == -signal.SIGKILL:
            message += ". The system does that when memory runs out"
            if self._started:
                message += f".\n{self._memory_advice()}"
        return Failure(kind, [message])

    def _memory_advice(self) -> str:
        from launcher.planning.memory_advice import host_advice

        config = self._job.config
        return host_advice(config, guess_device(config.train.device))

    def _wait_for_exit(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)

    def _kill_ranks(self) -> list[psutil.Process]:
        victims = []
        for process in filter(None, self._started.values()):
            with suppress(psutil.Error):
                victims += [process, *process.children(recursive=True)]
        for victim in victims:
            with suppress(psutil.Error):
                victim.kill()
        return victims

    def kill(self) -> None:
        """When this returns, no rank is left to write into the run's folder."""
        self._find_started()
        victims = self._kill_ranks()
        self._child.kill()
        self._child.wait()
        deadline = time.monotonic() + EXIT_SECONDS
        while any(map(_is_alive, victims)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
