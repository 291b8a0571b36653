"""A file in memory that takes no descriptor, and that notices when someone writes to it."""

import ctypes
import mmap
import os
import weakref
from functools import cache
from pathlib import Path

import numpy as np

from launcher.errors import TrainingError
from launcher.files.atomic import checksum

MAP_FAILED = ctypes.c_void_p(-1).value


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Pages:
    """Before 3.13, Python's mmap keeps its file open, and a large blend has thousands of files."""

    def __init__(self, descriptor: int, size: int, path: Path) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        # Every array over these pages keeps this object alive.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        data = (address, True)  # read-only
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": data}


class MappedFile:
    """`bytes` outlasts the file's removal or replacement. It shows what is written in place."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with path.open("rb") as file:
            self.status = os.fstat(file.fileno())
            size = self.status.st_size
            self.bytes = np.asarray(_Pages(file.fileno(), size, path) if size else [], np.uint8)

    def check_unchanged(self, known_checksum: str) -> None:
        """One stat, unless the file was touched. Reading a file that was cut would be a SIGBUS."""
        try:
            now, before = self.path.stat(), self.status
            if not os.path.samestat(now, before) or _stamp(now) == _stamp(before):
                return
            # People touch their files to keep them on scratch storage.
            if now.st_size == before.st_size and checksum(self.path) == known_checksum:
                self.status = now
                return
        except FileNotFoundError:
            return
        except OSError as error:
            raise TrainingError(
                f"{self.path}: cannot be read any more: {error.strerror}."
            ) from None
        change = "cut short" if now.st_size < before.st_size else "written to"
        raise TrainingError(
            f"{self.path}: was {change} while the run was reading it. Nothing was trained on the "
            "changed data. If the file is your own, restore it. A cache is rebuilt when you "
            "resume."
        )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
