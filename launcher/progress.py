"""Progress through long work: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

SECONDS_BETWEEN_LINES = 10
BAR_ABOVE_BYTES = 1 << 19

logger = logging.getLogger(__name__)


def byte_progress(title: str, total_bytes: int) -> AbstractContextManager[Callable[[int], None]]:
    return showing_progress(title, total_bytes, has_bar=total_bytes > BAR_ABOVE_BYTES)


@contextmanager
def showing_progress(title: str, total: int, has_bar: bool) -> Iterator[Callable[[int], None]]:
    """A function to call with how much of `total` is done."""
    if has_bar and sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    shown_at = time.monotonic()

    def log(done: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            logger.info("%s: %.0f%%", title, 100 * done / total)

    yield log
