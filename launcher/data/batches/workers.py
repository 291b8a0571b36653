"""Loader processes that live as long as their rank."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

from launcher.errors import LostProcessError

STEPS_AHEAD_PER_WORKER = 2
# A scheduler or Ctrl-C signals the whole group, and the rank still needs us until it has saved.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def _start_worker(parent: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    """A worker forked inside inherits this, so no signal ends it before it can ignore them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _serve(work: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    _start_worker(parent)
    with suppress(EOFError, ConnectionError):  # the rank has ended
        while True:
            pipe.send(_answer(work, pipe.recv()))


def _answer(work: Callable[[Any], Any], task: Any) -> tuple[Any, Exception | None]:
    try:
        return work(task), None
    except Exception as error:
        error.add_note(f"In a loader worker:\n{traceback.format_exc()}")
        return None, error


def _kill(processes: Iterable[BaseProcess]) -> None:
    for process in processes:
        process.kill()
        process.join()


class Workers:
    """Forked at once, so they import nothing and inherit the open data. They never use torch.

    Each has a pipe of its own, which ends when it dies. The shared queues of a
    ProcessPoolExecutor can hang for ever when a worker is killed.
    """

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        self.ahead = STEPS_AHEAD_PER_WORKER * count
        self.processes: list[BaseProcess] = []
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._threads = ThreadPoolExecutor(count, "loader")
        # Also at exit, before multiprocessing waits for its children.
        self._kill = Finalize(self, _kill, (self.processes,), exitpriority=0)
        for _ in range(count):
            self._fork(work)

    def _fork(self, work: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(work, theirs, os.getpid()))
        with theirs, warnings.catch_warnings(), _stop_signals_held():
            warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
            process.start()
            self.processes.append(process)
        self._idle.put(ours)

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Results in order, computed a few tasks ahead."""
        pending: deque[Future] = deque()
        for task in tasks:
            pending.append(self._threads.submit(self._ask_a_worker, task))
            if len(pending) > self.ahead:
                yield self._result_of(pending.popleft())
        while pending:
            yield self._result_of(pending.popleft())

    def _ask_a_worker(self, task: Any) -> Any:
        pipe = self._idle.get()
        try:
            pipe.send(task)
            return pipe.recv()
        finally:
            self._idle.put(pipe)

    def _result_of(self, answer: Future) -> Any:
        try:
            result, error = answer.result()
        except (EOFError, OSError):
            self.close()
            raise LostProcessError(
                "A loader worker died, perhaps for lack of memory. Try a lower dataset.workers."
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._kill()
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()
