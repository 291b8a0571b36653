"""The output of jobs that run side by side: whole lines, each with its job's name."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A process that a job has left behind may keep the pipe open for ever.
LAST_LINES_SECONDS = 2.0


@contextmanager
def labelled_output(label: str) -> Iterator[None]:
    """For all that this process writes, and the processes that it starts."""
    with _labelled(1, label.encode()), _labelled(2, label.encode()):
        try:
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()


@contextmanager
def _labelled(descriptor: int, label: bytes) -> Iterator[None]:
    original = os.dup(descriptor)
    reading, writing = os.pipe()
    copier = threading.Thread(target=_copy, args=(reading, os.dup(original), label), daemon=True)
    copier.start()
    os.dup2(writing, descriptor)
    os.close(writing)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
        copier.join(LAST_LINES_SECONDS)


def _copy(source: int, target: int, label: bytes) -> None:
    with open(source, "rb") as lines, open(target, "wb", buffering=0) as output:
        for line in lines:
            # A closed terminal must not end a job.
            with suppress(OSError):
                output.write(label + line.removesuffix(b"\n") + b"\n")
