"""Which Megatron release is installed, found without importing it."""

from functools import cache
from importlib.metadata import version

SUPPORTED = ((0, 16), (0, 21))


@cache
def megatron_release() -> tuple[int, int]:
    major, minor = version("megatron-core").split(".")[:2]
    return int(major), int(minor)


def is_old_release() -> bool:
    """Whether this is 0.16, the newest release for Python 3.11."""
    return megatron_release() < (0, 21)
