"""Compiles the C files beside this one, once for each user, and calls their functions."""

import ctypes
import hashlib
import logging
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from launcher.devices.extensions import UnavailableError
from launcher.errors import first_line
from launcher.files.atomic import write_atomically
from launcher.files.user_cache import user_cache
from launcher.host import c_compiler

SOURCE_FOLDER = Path(__file__).parent
FLAGS = "-std=gnu11", "-O2", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-Wl,-Bsymbolic"
# With fewer values than this, waking another thread costs more than it saves.
VALUES_FOR_A_THREAD = 1 << 14
CHECKSUM_BYTES = 16

log = logging.getLogger(__name__)


class Build(NamedTuple):
    """The shared C files, compiled with a folder of those for one precision and processor."""

    folder: str
    precision: str
    instructions: str
    # Not -march=native, because nodes with other processors may share the cache.
    flags: tuple[str, ...]
    runs_here: Callable[[], bool]

    def sources(self, pattern: str) -> list[Path]:
        folders = SOURCE_FOLDER, SOURCE_FOLDER / self.folder
        return [path for folder in folders for path in sorted(folder.glob(pattern))]


BUILDS = {
    torch.bfloat16: Build(
        "avx512_bf16",
        "bf16",
        "AVX-512",
        ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16", "-mfma"),
        lambda: torch.cpu._is_avx512_bf16_supported(),
    ),
    torch.float32: Build(
        "avx2_fp32", "fp32", "AVX2", ("-mavx2", "-mfma"), lambda: torch.cpu._is_avx2_supported()
    ),
}


def functions(dtype: torch.dtype) -> ctypes.CDLL:
    if isinstance(loaded := _load_once(BUILDS[dtype]), str):
        raise UnavailableError(loaded)
    return loaded


@cache
def _load_once(build: Build) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    if not build.runs_here():
        return f"this processor lacks {build.instructions}'s {build.precision} instructions"
    try:
        return _load(build)
    except (OSError, RuntimeError, ValueError) as error:
        why = first_line(error)
        log.warning("%s will be slower without our C kernels: %s", build.precision, why)
        return f"they do not compile or load: {why}"


def _load(build: Build) -> ctypes.CDLL:
    sources = [path.read_bytes() for path in build.sources("*.[ch]")]
    digest = hashlib.sha256(repr([FLAGS, build.flags, sources]).encode())
    cached = user_cache() / "kernels" / f"{build.precision}-{digest.hexdigest()[:16]}.so"
    with suppress(OSError):
        # Loading a library that is cut short would kill the process.
        if _is_whole(cached.read_bytes()):
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        _compile(build, built)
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


def _compile(build: Build, output: Path) -> None:
    compiler = c_compiler()
    command = [*compiler, *FLAGS, *build.flags, f"-I{SOURCE_FOLDER / build.folder}"]
    result = subprocess.run(
        [*command, *build.sources("*.c"), "-o", output, "-lm"], capture_output=True, text=True
    )
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        why = errors[0] if errors else result.stderr or f"exit status {result.returncode}"
        raise RuntimeError(f"{compiler[0]} failed: {why}")


def threads_for(values: int) -> int:
    return max(1, min(torch.get_num_threads(), values // VALUES_FOR_A_THREAD))


def call(name: str, *arguments: Any, dtype: torch.dtype, values: int) -> None:
    """Tensors go as their addresses, and the threads that `values` of work can use come last."""
    getattr(functions(dtype), name)(*map(_as_c, arguments), threads_for(values))


def _as_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return ctypes.c_float(argument) if isinstance(argument, float) else argument


def require_one_precision(*tensors: Tensor) -> None:
    dtype = tensors[0].dtype
    are_alike = all(each.dtype == dtype and each.is_cpu for each in tensors)
    require(are_alike and dtype in BUILDS, *tensors)


def require(fits: bool, *tensors: Tensor) -> None:
    """C checks nothing, and would read or write beyond a tensor."""
    if not fits:
        described = ", ".join(f"{each.dtype} {list(each.shape)}" for each in tensors)
        raise ValueError(f"These tensors do not fit the kernel: {described}")
