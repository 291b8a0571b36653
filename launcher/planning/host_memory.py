"""The host's memory: how much this process may use, and how much a rank needs. No torch."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from launcher.families.blocks.base import FP32
from launcher.planning.memory import Memory
from launcher.planning.plan import Plan, with_vocabulary

GIB = 1 << 30
# Python, torch and Megatron, and on an accelerator its libraries and their buffers.
PROCESS_BYTES_ON_CPU, PROCESS_BYTES_ON_ACCELERATOR = GIB, 4 * GIB
LOADER_WORKER_BYTES = GIB // 2
# A plain save copies an accelerator's state to the host this much at a time.
SAVE_BUFFER_BYTES = 2 * GIB
# Loading reads, joins and converts one whole tensor at a time.
COPIES_WHILE_LOADING = 4
# As in optim/offload.py: three buffers for gradients and three for 16-bit weights, and the most of
# the last pinned slab that stays unused.
STAGING_BYTES, LARGEST_SLAB_BYTES = 3 * (1 << 23) * (FP32 + 2), GIB


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or less under a container's or a Slurm job's limit."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(root)])


def _cgroup_limits(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # Any group above this one may hold the limit. "max" means none.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):
                yield int((mount / folder / name).read_text())


def offload_bytes(memory: Memory) -> int:
    """The host memory that optimizer.offload pins for a rank."""
    state = sum(memory.offloaded.values())
    return state and state + STAGING_BYTES + min(state, LARGEST_SLAB_BYTES)


def rank_host_bytes(plan: Plan) -> int:
    """About the most host memory that one rank holds, with its loader workers."""
    config, parts = plan.config, plan.memory.parts | plan.memory.offloaded
    tensors = with_vocabulary(config).description.repeated_tensors()
    loading = COPIES_WHILE_LOADING * FP32 * max(each.tensor.size for each in tensors)
    # Without master weights, the trained weights are in fp32 and as large as their gradients.
    saved = (parts["master_weights"] or parts["gradients"]) + parts["optimizer"] + parts["ema"]
    if plan.device == "cpu":
        lasting, saving = PROCESS_BYTES_ON_CPU + plan.memory.total, 0
    else:
        lasting = PROCESS_BYTES_ON_ACCELERATOR + offload_bytes(plan.memory)
        saving = min(saved, SAVE_BUFFER_BYTES)
    if config.checkpoint.async_save:
        saving = saved
    return lasting + max(loading, saving) + config.dataset.workers * LOADER_WORKER_BYTES
