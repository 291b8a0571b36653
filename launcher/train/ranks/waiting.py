"""Waiting for another rank's slow work, for longer than a collective may take."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from launcher.engine.rank import Rank
from launcher.errors import StoppedError
from launcher.schema import Config
from launcher.train.ranks.stopping import StopRequest

LONGEST_PAUSE_SECONDS = 1.0

Result = TypeVar("Result")


def patiently(
    config: Config, rank: Rank, stop: StopRequest | None, work: Callable[[], Result]
) -> Result:
    """`rank.together` for work on the host that may take hours. `work` must use no collective.

    It runs in a thread, while the ranks keep asking each other whether they are done. So no
    collective is long, and a rank that dies is missed as soon as in training. A stop signal to
    any rank raises StoppedError on all.
    """
    if rank.world_size == 1:
        return work()
    outcome: Future[Result] = Future()
    pause = min(LONGEST_PAUSE_SECONDS, config.parallel.timeout_minutes * 60 / 10)

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    def is_done() -> bool:
        if not wait([outcome], pause).done:
            return False
        outcome.result()
        return True

    # A daemon, so that another rank's failure ends this one without waiting for the work.
    worker = threading.Thread(target=run, name="slow work", daemon=True)
    worker.start()
    while not all(rank.gather_json(rank.together(is_done))):
        for number in filter(None, rank.gather_json(None if stop is None else stop.signal)):
            raise StoppedError(number)
    worker.join()
    return outcome.result()


def on_first_rank(
    config: Config, rank: Rank, stop: StopRequest | None, work: Callable[[], Any]
) -> Any:
    """Every rank gets its result, however long it takes."""
    result = patiently(config, rank, stop, work if rank.index == 0 else lambda: None)
    return rank.broadcast_json(result)
