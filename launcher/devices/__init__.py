"""What CPU, CUDA and NPU each need. Importing this package does not import torch."""

import os
import shlex
import shutil
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def has_driver(kind: str) -> bool:
    if kind == "npu":
        return os.path.exists("/dev/davinci_manager")
    is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return is_visible and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def guess_device(requested: str) -> str:
    """What `train.device` would come to on this machine, judged from its drivers."""
    if requested != "auto":
        return requested
    if has_driver("cuda"):
        return "cuda"
    return "npu" if has_driver("npu") and find_spec("torch_npu") is not None else "cpu"


def c_compiler() -> list[str]:
    """The command that compiles the CPU's kernels."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"there is no C compiler ({command[0]})")
    return command


@cache
def guess_c_kernels_in_fp32() -> bool:
    """Whether fp32 would run on them on this machine, judged from its processor and compiler."""
    try:
        c_compiler()
        with Path("/proc/cpuinfo").open() as facts:
            flags = next((line.split() for line in facts if line.startswith("flags")), [])
    except (OSError, RuntimeError, ValueError):
        return False
    return "avx2" in flags and "avx512f" not in flags
