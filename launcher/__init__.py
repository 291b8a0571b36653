"""Validated configs that train on megatron-core. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.files.metrics import read_metrics
    from launcher.launch.start import run
    from launcher.schema import Config
    from launcher.train.callbacks.base import Callback, Training

__all__ = ["Callback", "Config", "Training", "read_metrics", "run"]

_HOMES = {
    "Callback": "launcher.train.callbacks.base",
    "Training": "launcher.train.callbacks.base",
    "Config": "launcher.schema",
    "read_metrics": "launcher.files.metrics",
    "run": "launcher.launch.start",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `launcher.optim` and loader workers don't pay for the rest.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")
