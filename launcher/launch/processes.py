"""What each started process needs: its threads, its signals, and an end when its parent ends."""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Self

from launcher.schema import Config
from launcher.train.ranks.stopping import STOP_SIGNALS

PARENT_VARIABLE = "LAUNCHER_PARENT_PID"
PR_SET_PDEATHSIG = 1


class StopSignals:
    """Records signals in place of dying of them, so that the ranks have time to save."""

    def __init__(
        self,
        numbers: Iterable[int] = STOP_SIGNALS,
        asked_elsewhere: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.received: list[int] = []
        self._numbers = tuple(numbers)
        self._asked_elsewhere = asked_elsewhere
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {n: signal.signal(n, self._record) for n in self._numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, _frame: FrameType | None) -> None:
        self.received.append(number)

    def first(self) -> int | None:
        return self.received[0] if self.received else self._asked_elsewhere()

    def is_urgent(self) -> bool:
        """Ctrl-C after an earlier signal. Schedulers repeat SIGTERM, so that does not count."""
        return signal.SIGINT in self.received[1:]


class UnwindingSignals(StopSignals):
    """A stop signal unwinds as Ctrl-C does, so that half-written files are removed."""

    def __init__(self) -> None:
        super().__init__(number for number in STOP_SIGNALS if number != signal.SIGINT)

    def _record(self, number: int, _frame: FrameType | None) -> None:
        raise SystemExit(128 + number)


def end_with_parent(parent: int) -> None:
    """Die as soon as the parent does, even of SIGKILL."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(
        PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0
    ):
        watch_parent(parent)
    if os.getppid() != parent:
        os._exit(1)


def watch_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()


def become_pool_worker(parent: int, inherited_variables: Iterable[str]) -> None:
    """Outlive a stop signal between jobs, but not the sweep."""
    # joblib limits each library's threads, which would overrule a job's own OMP_NUM_THREADS.
    for name in os.environ.keys() - set(inherited_variables):
        if name.endswith("_THREADS"):
            del os.environ[name]
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    watch_parent(parent)


def physical_cores() -> list[list[int]]:
    """The processors that this process may run on, by the core that they share."""
    if sys.platform != "linux":
        return [[cpu] for cpu in range(os.cpu_count() or 1)]
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
            core = (topology / "thread_siblings_list").read_text()
        except OSError:
            core = str(cpu)
        cores.setdefault(core, []).append(cpu)
    return list(cores.values())


def usable_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    cores = physical_cores()
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(len(cores), math.ceil(int(quota) / int(period)))
    return len(cores)


def rank_variables(config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environment` for a rank. The user's own settings win."""
    cores, local_ranks = usable_cores(), config.parallel.nproc
    threads = max(1, cores // local_ranks)
    if "LOCAL_RANK" in environment and environment.get("SLURM_CPUS_PER_TASK", "").isdigit():
        # Each Slurm task is one rank, with cores of its own.
        threads = min(cores, int(environment["SLURM_CPUS_PER_TASK"]))
    defaults = {"OMP_NUM_THREADS": str(threads)}
    if config.parallel.nnodes == 1 and sys.platform == "linux":
        # gloo would look up the host's name, which many containers cannot resolve.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return {**{k: v for k, v in defaults.items() if not environment.get(k)}, **config.env}
