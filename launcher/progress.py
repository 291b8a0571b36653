"""Progress through a number of bytes: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SECONDS_BETWEEN_LINES = 10
BAR_ABOVE_BYTES = 1 << 19

logger = logging.getLogger(__name__)


@contextmanager
def byte_progress(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """A function to call with the number of bytes that are done."""
    if sys.stderr.isatty() and total_bytes > BAR_ABOVE_BYTES:
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total_bytes)
            yield lambda done: bar.update(task, completed=done)
        return
    shown_at = time.monotonic()

    def log(done: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            logger.info("%s: %.0f%%", title, 100 * done / total_bytes)

    yield log
