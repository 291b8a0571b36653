"""Keeps a restarted node out of the store in which the ranks of an earlier start met.

That store lives until its own node has noticed the failure, and is full of dead ranks' addresses.
"""

import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from launcher.errors import TrainingError

USED_KEY = "launcher/used"
PAUSE_SECONDS = 0.5


def _connect(address: str, port: int) -> Any:
    from torch.distributed import TCPStore

    # torch would keep trying until a server is there.
    socket.create_connection((address, port), timeout=10).close()
    return TCPStore(address, port, timeout=timedelta(seconds=10), wait_for_workers=False)


def mark_as_used(address: str, port: int) -> None:
    with suppress(OSError, RuntimeError):
        _connect(address, port).add(USED_KEY, 1)


def wait_while_used(address: str, port: int, seconds: float) -> None:
    """Returns when there is no store at that address, or a new one."""
    deadline = time.monotonic() + seconds
    with suppress(OSError, RuntimeError):
        store = _connect(address, port)
        while store.check([USED_KEY]) and time.monotonic() < deadline:
            time.sleep(PAUSE_SECONDS)
    if time.monotonic() >= deadline:
        raise TrainingError(f"the ranks of another launch still use {address}:{port}")
