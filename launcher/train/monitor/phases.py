"""How long each phase of a step takes, without ever waiting for the device."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _HostEvent:
    """A device's event, for the CPU, where work is done when its call returns."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end.seconds - self.seconds) * 1000


def mark_time(device: torch.device) -> Any:
    """An event at this point of the device's timeline."""
    event: Any = _HostEvent()
    if device.type != "cpu":
        event = torch.get_device_module(device).Event(enable_timing=True)
    event.record()
    return event


class PhaseClock:
    """Times phases on the device's own timeline, because the host runs ahead of an accelerator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The events around each phase's last two turns. The last may still be running.
        self._turns: dict[str, deque[tuple[Any, Any]]] = defaultdict(lambda: deque(maxlen=2))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = mark_time(self._device)
        with torch.profiler.record_function(f"launcher::{name}"):
            yield
        self._turns[name].appendleft((start, mark_time(self._device)))

    def latest_seconds(self) -> dict[str, float]:
        """`NAME_seconds` of each phase's latest turn that the device has finished."""
        seconds = {}
        for name, turns in self._turns.items():
            for start, end in turns:
                if end.query():
                    seconds[f"{name}_seconds"] = start.elapsed_time(end) / 1000
                    break
        return seconds
