"""The CPU's C kernels are no operators of torch, so a dispatch mode does not see them."""

from contextlib import contextmanager
from unittest import mock


@contextmanager
def without_c_kernels():
    from launcher.devices.kernels import cpu, kernels_for, native

    others = [each for each in cpu.CANDIDATES if each not in native.CANDIDATES]
    with mock.patch.object(cpu, "CANDIDATES", others):
        kernels_for.cache_clear()
        try:
            yield
        finally:
            kernels_for.cache_clear()
