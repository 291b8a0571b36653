"""What CPU, CUDA and NPU each need. Importing this package does not import torch."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher.devices.rank import Rank
    from launcher.schema import Config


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


def start_rank(
    config: "Config", on_joined: Callable[["Rank"], None] | None = None
) -> AbstractContextManager["Rank"]:
    """Patch and import Megatron, and join the other ranks.

    `on_joined` runs before the layout's groups are made, which ranks that disagree would hang in.
    """
    from launcher.devices.rank import running_rank

    return running_rank(config, on_joined)
