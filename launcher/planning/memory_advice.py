"""What to tell a user whose run is too large for its device, before it starts or after it fails."""

import errno
import re
import shlex
from dataclasses import dataclass
from typing import Literal

from launcher.planning.host_memory import rank_host_bytes, usable_memory
from launcher.planning.layout_search import USABLE_SHARE, fitting_layouts
from launcher.planning.plan import Plan, make_plan, with_vocabulary
from launcher.schema import Config
from launcher.units import bytes_text

# The words of torch's CPU allocator, of C++, and of torch_npu's allocator of pinned memory.
HOST_EXHAUSTED = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|host out of memory"
)
# Not all of these come as torch.OutOfMemoryError: the driver and cuBLAS allocate too.
DEVICE_EXHAUSTED = re.compile(r"(CUDA|NPU)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
# After a layout has failed, the estimate for the next must be at most this share of its own.
SHARE_AFTER_FAILURE = 0.8


@dataclass(frozen=True)
class Capacity:
    """A rank's device, the precision that it computes in, and the memory that it has."""

    device: str
    precision: str
    memory_bytes: int

    @classmethod
    def of_cpu(cls, config: Config) -> "Capacity":
        """The node's ranks share its memory."""
        precision = "fp32" if config.train.precision == "auto" else config.train.precision
        return cls("cpu", precision, usable_memory() // (config.parallel.nproc or 1))

    def plan(self, config: Config) -> Plan:
        train = config.train.model_copy(update={"precision": self.precision})
        return make_plan(config.model_copy(update={"train": train}), self.device)


def exhausted_memory(error: BaseException | None) -> Literal["host", "device"] | None:
    """Which memory ran out, if that is what caused `error`."""
    while error is not None:
        text = str(error) if isinstance(error, RuntimeError) else ""
        is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
        if isinstance(error, MemoryError) or is_refused or HOST_EXHAUSTED.search(text):
            return "host"
        if type(error).__name__ == "OutOfMemoryError" or DEVICE_EXHAUSTED.search(text):
            return "device"
        error = error.__cause__
    return None


def warning_before_start(config: Config, capacity: Capacity, trains: bool = True) -> str | None:
    """None when the plan fits. Without training, only the weights are counted."""
    memory = capacity.plan(config).memory
    needed = memory.total if trains else memory.parts["weights"]
    if needed <= USABLE_SHARE * capacity.memory_bytes:
        return None
    return (
        f"The run may run out of memory. {_comparison(needed, capacity)} "
        f"{_layout_advice(config, capacity, capacity.memory_bytes)}"
    )


def advice_after_failure(config: Config, capacity: Capacity) -> str:
    """For a device whose memory ran out, even though the estimate may have fitted."""
    needed = capacity.plan(config).memory.total
    advice = _comparison(needed, capacity)
    if needed <= USABLE_SHARE * capacity.memory_bytes:
        advice += " So the estimate is too low, or another process holds some of it."
    budget = min(capacity.memory_bytes, int(SHARE_AFTER_FAILURE * needed / USABLE_SHARE))
    return f"{advice} {_layout_advice(config, capacity, budget)}"


def host_advice(config: Config, device: str) -> str:
    """For a host whose memory ran out."""
    if device == "cpu":
        return advice_after_failure(config, Capacity.of_cpu(config))
    ranks = config.parallel.nproc or 1
    needed = ranks * rank_host_bytes(make_plan(config, device))
    remedies = ["checkpoint.async_save=false"] * config.checkpoint.async_save
    remedies += ["a lower dataset.workers"] * bool(config.dataset.workers)
    remedies += ["more memory for the job (under Slurm, hydra.launcher.mem_gb or --mem)"]
    return (
        f"The node's {ranks} rank(s) need about {bytes_text(needed)} of host memory, and may use "
        f"{bytes_text(usable_memory())}. Try {', or '.join(remedies)}."
    )


def _comparison(needed: int, capacity: Capacity) -> str:
    size = bytes_text(capacity.memory_bytes)
    has = f"its {capacity.device.upper()} device has {size}"
    if capacity.device == "cpu":
        has = f"its share of the machine's memory is {size}"
    return f"A rank needs about {bytes_text(needed)}, and {has}."


def _layout_advice(config: Config, capacity: Capacity, budget: int) -> str:
    layouts = fitting_layouts(with_vocabulary(config), capacity.device, capacity.precision, budget)
    if layouts:
        return (
            f"For a layout that needs about {bytes_text(layouts[0].memory_bytes)}, add:\n"
            f"  {shlex.join(layouts[0].overrides)}"
        )
    # More ranks on one machine's CPU would only share the same memory.
    more = "nodes (parallel.nnodes)"
    if capacity.device != "cpu":
        more = "ranks (parallel.nproc, parallel.nnodes)"
    lora = "" if config.finetune.lora else ", finetune=lora"
    outcome = "fits" if budget == capacity.memory_bytes else "needs much less"
    return (
        f"No layout of {config.parallel.world_size} rank(s) {outcome}. "
        f"Try more {more}{lora}, or a shorter dataset.seq_length."
    )
