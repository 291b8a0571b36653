"""Validated configs that train on megatron-core. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.launch.start import run
    from launcher.schema import Config

__all__ = ["Config", "run"]


def __getattr__(name: str) -> Any:
    # On demand, so that `launcher.optim` and loader workers don't pay for the rest.
    if name == "Config":
        from launcher.schema import Config

        return Config
    if name == "run":
        from launcher.launch.start import run

        return run
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")
