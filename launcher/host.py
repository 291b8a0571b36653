"""This machine's C compiler and processor, as far as they can be known without torch."""

import os
import shlex
import shutil
from functools import cache
from pathlib import Path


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
