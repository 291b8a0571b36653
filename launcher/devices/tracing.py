"""Each device's profiler: recording a trace, writing it, and what its operators cost."""

import csv
import shutil
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch.autograd import DeviceType

OUTSIDE_OPERATORS = "(kernels outside torch's operators)"


class OperatorCost(NamedTuple):
    """All calls of one operator. The time is the device's, without that of operators inside it."""

    name: str
    calls: int
    seconds: float


class Recording(Protocol):
    """A recording, which starts when it is made."""

    def stop(self) -> None: ...

    def write(self, stem: Path) -> list[OperatorCost]:
        """After `stop`. It writes the folder `stem`, or that name with an extension."""


def start_trace(device: torch.device, scratch: Path) -> Recording:
    """`scratch` is a folder for a profiler that writes as it records."""
    return AscendTrace(scratch) if device.type == "npu" else TorchTrace(device.type == "cuda")


class TorchTrace:
    """torch's profiler, for CPU and CUDA."""

    def __init__(self, on_cuda: bool) -> None:
        kinds = torch.profiler.ProfilerActivity
        self._on_cuda = on_cuda
        self._profile = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * on_cuda])
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()

    def write(self, stem: Path) -> list[OperatorCost]:
        path = stem.with_suffix(".json")
        self._profile.export_chrome_trace(str(path))
        # The profiler only prints its failures.
        if not path.is_file():
            raise FileNotFoundError(f"torch's profiler did not write {path}")
        events = self._profile.key_averages()
        operators = [event for event in events if event.device_type == DeviceType.CPU]
        if not self._on_cuda:
            return [OperatorCost(e.key, e.count, e.self_cpu_time_total / 1e6) for e in operators]
        # A kernel's time is listed twice: by itself, and under the operator that launched it.
        costs = [OperatorCost(e.key, e.count, e.self_device_time_total / 1e6) for e in operators]
        kernels = [
            e for e in events if e.device_type != DeviceType.CPU and not e.is_user_annotation
        ]
        in_kernels = sum(event.self_device_time_total for event in kernels) / 1e6
        outside = in_kernels - sum(cost.seconds for cost in costs)
        return [*costs, OperatorCost(OUTSIDE_OPERATORS, 0, max(outside, 0.0))]


class AscendTrace:
    """torch_npu's profiler. It keeps no events in memory, and parses its own files afterwards."""

    def __init__(self, scratch: Path) -> None:
        profiler = import_module("torch_npu.profiler")
        actions, kinds = profiler.ProfilerAction, profiler.ProfilerActivity
        self._scratch = scratch
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        self._profile = profiler.profile(
            activities=[kinds.CPU, kinds.NPU],
            # All our steps are its first. Stopped in mid-cycle, it would warn of incomplete data.
            schedule=lambda step: actions.NONE if step else actions.RECORD_AND_SAVE,
            on_trace_ready=profiler.tensorboard_trace_handler(str(scratch), analyse_flag=False),
        )
        self._profile.start()

    def stop(self) -> None:
        self._profile.step()
        self._profile.stop()

    def write(self, stem: Path) -> list[OperatorCost]:
        shutil.rmtree(stem, ignore_errors=True)
        self._scratch.rename(stem)
        import_module("torch_npu.profiler.profiler").analyse(str(stem))
        tables = list(stem.glob("*/ASCEND_PROFILER_OUTPUT/operator_details.csv"))
        # The profiler only prints its failures.
        if not tables:
            raise FileNotFoundError(f"torch_npu's profiler left no operator_details.csv in {stem}")
        calls: Counter[str] = Counter()
        seconds: dict[str, float] = {}
        with tables[0].open(newline="") as file:
            for row in csv.DictReader(file):
                name = row["Name"]
                calls[name] += 1
                seconds[name] = (
                    seconds.get(name, 0.0) + float(row["Device Self Duration(us)"]) / 1e6
                )
        return [OperatorCost(name, calls[name], seconds[name]) for name in calls]
