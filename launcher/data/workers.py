"""Loader processes that live as long as their rank."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from launcher.errors import TrainingError

STEPS_AHEAD_PER_WORKER = 2
# A scheduler or Ctrl-C signals the whole group, and the rank still needs us until it has saved.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_work: Callable[[Any], Any]


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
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


def _run(task: Any) -> Any:
    return _work(task)


class Workers:
    """Forked at once, so they import nothing and inherit the open data. They never use torch."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        self.ahead = STEPS_AHEAD_PER_WORKER * count
        context = multiprocessing.get_context("fork")
        others = set(multiprocessing.active_children())
        self.pool = ProcessPoolExecutor(count, context, _start_worker, (work, os.getpid()))
        with warnings.catch_warnings(), _stop_signals_held():
            warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
            started = self.pool.submit(os.getpid)
        started.result()
        self.processes = set(multiprocessing.active_children()) - others

    def map(self, tasks: Iterable[Any]) -> Iterator[Any]:
        """Results in order, computed a few tasks ahead."""
        pending: deque[Future] = deque()
        try:
            for task in tasks:
                pending.append(self.pool.submit(_run, task))
                if len(pending) > self.ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            self.close()
            raise TrainingError(
                "A loader worker died, perhaps for lack of memory. Try a lower dataset.workers."
            ) from None

    def close(self) -> None:
        # A broken pool would wait for ever for workers that ignore its SIGTERM.
        if not all(process.is_alive() for process in self.processes):
            for process in self.processes:
                process.kill()
        self.pool.shutdown(cancel_futures=True)
