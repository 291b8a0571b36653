"""Optional packages that bring kernels. One that is absent is told from one that is broken."""

from importlib import import_module
from typing import Any

# Why each package that was hidden from Megatron failed to import.
broken_extensions: dict[str, str] = {}


class UnavailableError(Exception):
    """A kernel does not apply here: its package is absent, or the hardware or dtype is wrong."""


class BrokenExtensionError(Exception):
    """A kernel's package already failed to import, and the user was told then."""


def optional_module(name: str) -> Any:
    """The module. Raises UnavailableError if it is absent, and another error if it is broken."""
    package = name.partition(".")[0]
    if package in broken_extensions:
        raise BrokenExtensionError(f"{package} fails to import: {broken_extensions[package]}")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in (name, package) and not name.startswith(f"{error.name}."):
            raise
        raise UnavailableError(f"{package} is not installed") from error
