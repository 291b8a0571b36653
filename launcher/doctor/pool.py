"""Rank processes that serve many checks, because each takes seconds to import Megatron."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from launcher.doctor.results import CheckFailedError
from launcher.errors import UserError
from launcher.launch.processes import PARENT_VARIABLE

# Asks a process to write where each of its threads is.
STACK_SIGNAL = signal.SIGUSR2
# After a rank reports that another has gone, the time that the other has to say why.
GRACE_SECONDS = 5
OUTPUT_LINES = 25


class RanksHungError(CheckFailedError):
    """A rank did not answer in time."""


class _Worker:
    def __init__(self, index: int, log: Path, variables: Mapping[str, str]) -> None:
        self.index, self._log, self._log_start = index, log, 0
        self.pipe, theirs = Pipe()
        with theirs, log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "launcher.doctor.worker", str(theirs.fileno())],
                env={**os.environ, **variables, PARENT_VARIABLE: str(os.getpid())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # A group of its own, so that the compilers that it starts end with it.
                process_group=0,
            )

    def send(self, request: Mapping[str, Any]) -> None:
        self._log_start = self._log.stat().st_size
        with suppress(OSError):  # if it is dead, `receive` says so
            self.pipe.send_bytes(json.dumps(request).encode())

    def receive(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.pipe.recv_bytes()))
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        status = self.process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return {"kind": "crash", "error": f"rank {self.index} died ({how}).\n{self._output()}"}

    def stack(self) -> str:
        self._log_start = self._log.stat().st_size
        self.process.send_signal(STACK_SIGNAL)
        time.sleep(0.5)
        return self._output(from_top=True)

    def _output(self, from_top: bool = False) -> str:
        """What it wrote during this request. In a stack, the innermost calls come first."""
        text = self._log.read_bytes()[self._log_start :].decode(errors="replace")
        before, fatal, stack = text.partition("Fatal Python error")
        lines, stack_lines = before.splitlines(), (fatal + stack).splitlines()
        kept = lines[:OUTPUT_LINES] if from_top else lines[-OUTPUT_LINES:]
        return "\n".join([*kept, *stack_lines[:OUTPUT_LINES]])

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process can be stuck in a driver
            self.process.wait(GRACE_SECONDS)
        self.pipe.close()


class RankPool:
    """Processes start when they are first needed, and anew after a failure."""

    def __init__(self, folder: Path, variables: Mapping[str, str], timeout_seconds: float) -> None:
        self._folder, self._variables = folder, variables
        self.timeout_seconds = timeout_seconds
        self._workers: dict[int, _Worker] = {}

    def call(self, count: int, request: Mapping[str, Any]) -> list[Any]:
        """The answers of the first `count` processes. worker.py says what a request holds."""
        for index in set(range(count)) - self._workers.keys():
            log = self._folder / f"{uuid.uuid4().hex}.log"
            self._workers[index] = _Worker(index, log, self._variables)
        workers = [self._workers[index] for index in range(count)]
        store = self._folder / f"{uuid.uuid4().hex}.store"
        for worker in workers:
            worker.send({**request, "index": worker.index, "store": str(store)})
        try:
            return self._collect(workers)
        except BaseException:
            # A device's context or a process group may be broken for good.
            for worker in workers:
                self._workers.pop(worker.index).end()
            raise

    def _collect(self, workers: list[_Worker]) -> list[Any]:
        waiting = {worker.pipe: worker for worker in workers}
        deadline, answers, echo = time.monotonic() + self.timeout_seconds, {}, None
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for worker in [each for each in workers if each.pipe in ready]:
                del waiting[worker.pipe]
                answer = worker.receive()
                if "error" not in answer:
                    answers[worker.index] = answer["value"]
                elif answer["kind"] == "contact":
                    echo = echo or answer["error"]
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                else:
                    kind = UserError if answer["kind"] == "user" else CheckFailedError
                    raise kind(answer["error"])
        if echo is not None:
            raise CheckFailedError(echo)
        if late := list(waiting.values()):
            raise RanksHungError(
                f"no answer from rank {', '.join(str(worker.index) for worker in late)} within "
                f"{self.timeout_seconds:g} s (parallel.timeout_minutes).\n{late[0].stack()}"
            )
        return [answers[worker.index] for worker in workers]

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].end()
