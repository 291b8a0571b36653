"""Tells a failure that comes of exhausted memory from the others. No torch."""

import errno
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

# The words of torch's CPU allocator, of C++, and of torch_npu's allocator of pinned memory.
HOST_EXHAUSTED = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|host out of memory"
)
# Not all of these come as torch.OutOfMemoryError: the driver and the libraries allocate too.
DEVICE_EXHAUSTED = re.compile(
    r"(CUDA|Cuda|NPU)\b.{0,20}out of memory|(CUBLAS|CUDNN)_STATUS_\w*ALLOC\w*_FAILED"
)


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


def kills_for_memory() -> int | None:
    """How many processes the kernel has killed for lack of memory, a container's limit included."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return None
