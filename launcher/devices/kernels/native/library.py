"""Compiles the C files beside this one, once for each user, and calls their functions."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from launcher.devices.extensions import UnavailableError
from launcher.errors import first_line
from launcher.files.atomic import write_atomically
from launcher.files.user_cache import user_cache

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# Not -march=native, because nodes with other processors may share the cache.
FLAGS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-Wl,-Bsymbolic"),
    *("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16", "-mfma"),
)
# With fewer values than this, waking another thread costs more than it saves.
VALUES_FOR_A_THREAD = 1 << 14
CHECKSUM_BYTES = 16

log = logging.getLogger(__name__)


def functions() -> ctypes.CDLL:
    if isinstance(loaded := _load_once(), str):
        raise UnavailableError(loaded)
    return loaded


@cache
def _load_once() -> ctypes.CDLL | str:
    """The library, or why there is none."""
    try:
        return _load()
    except UnavailableError as error:
        return str(error)
    except (OSError, RuntimeError, ValueError) as error:
        log.warning("bf16 will be slower without our C kernels: %s", first_line(error))
        return f"they do not compile or load: {first_line(error)}"


def _load() -> ctypes.CDLL:
    if not torch.cpu._is_avx512_bf16_supported():
        raise UnavailableError("this processor lacks AVX-512's bf16 instructions")
    digest = hashlib.sha256(repr([FLAGS, *(path.read_bytes() for path in SOURCES)]).encode())
    cached = user_cache() / "kernels" / f"bf16-{digest.hexdigest()[:16]}.so"
    with suppress(OSError):
        # Loading a library that is cut short would kill the process.
        if _is_whole(cached.read_bytes()):
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        _compile(built)
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cached, _with_checksum(built.read_bytes()))
            return ctypes.CDLL(str(cached))
        except OSError:  # the cache is read-only, or programs may not run from it
            return ctypes.CDLL(str(built))


def _with_checksum(code: bytes) -> bytes:
    """The loader ignores what follows a library."""
    return code + xxhash.xxh3_128_digest(code)


def _is_whole(stored: bytes) -> bool:
    return stored == _with_checksum(stored[:-CHECKSUM_BYTES])


def _compile(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"there is no C compiler ({compiler[0]})")
    files = [path for path in SOURCES if path.suffix == ".c"]
    result = subprocess.run(
        [*compiler, *FLAGS, *files, "-o", output, "-lm"], capture_output=True, text=True
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        why = errors[0] if errors else result.stderr or f"exit status {result.returncode}"
        raise RuntimeError(f"{compiler[0]} failed: {why}")


def threads_for(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // VALUES_FOR_A_THREAD))


def call(name: str, *arguments: Any, values: int) -> None:
    """Tensors go as their addresses, and the threads that `values` of work can use come last."""
    getattr(functions(), name)(*map(_as_c, arguments), threads_for(values))


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def require_bf16(*tensors: Tensor) -> None:
    require(all(each.dtype == torch.bfloat16 and each.is_cpu for each in tensors), *tensors)


def require(fits: bool, *tensors: Tensor) -> None:
    """C checks nothing, and would read or write beyond a tensor."""
    if not fits:
        described = ", ".join(f"{each.dtype} {list(each.shape)}" for each in tensors)
        raise ValueError(f"These tensors do not fit the kernel: {described}")
