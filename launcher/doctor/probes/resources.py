"""The memory and the time that a few steps take."""

import ctypes
import gc
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from launcher.doctor.probes.runs import take_steps
from launcher.engine.rank import Rank
from launcher.planning.plan import make_plan
from launcher.schema import Config
from launcher.train.monitor.throughput import peak_teraflops

SAMPLING_SECONDS = 0.01
NEXT_TO_NO_MODEL = {"hidden_size": 16}


def measure(config: Config, rank: Rank) -> dict[str, Any]:
    device = rank.device
    # The plan leaves out what a process takes once: code, compilers, the libraries' workspaces.
    model = config.model.model_copy(update=NEXT_TO_NO_MODEL)
    train = config.train.model_copy(update={"steps": 1})
    take_steps(config.model_copy(update={"model": model, "train": train}), rank)
    gc.collect()
    with _host_peak() if device.type == "cpu" else _device_peak(device) as peak_bytes:
        found = take_steps(config, rank) | {"peak_bytes": peak_bytes()}
    plan = make_plan(config, device.type)
    planned = {"planned_bytes": plan.memory.total, "parameters": plan.parameters}
    return found | planned | {"peak_teraflops": peak_teraflops(device, config.train.precision)}


@contextmanager
def _device_peak(device: torch.device) -> Iterator[Callable[[], int]]:
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    yield lambda: module.max_memory_allocated(device) - before


@contextmanager
def _host_peak() -> Iterator[Callable[[], int]]:
    if platform.libc_ver()[0] == "glibc":
        # What earlier work freed is still resident, and would be used again unseen.
        ctypes.CDLL(None).malloc_trim(0)
    process, is_over = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not is_over.wait(SAMPLING_SECONDS):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield lambda: peak - before
    finally:
        is_over.set()
