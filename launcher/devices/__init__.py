"""What CPU, CUDA and NPU each need. Importing this package does not import torch."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from launcher.devices.rank import Rank
    from launcher.schema import Config


def guess_device(requested: str) -> str:
    """What `train.device` would come to on this machine, judged from its drivers."""
    if requested != "auto":
        return requested
    cuda_is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if cuda_is_visible and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return "cuda"
    if os.path.exists("/dev/davinci_manager") and find_spec("torch_npu") is not None:
        return "npu"
    return "cpu"


def start_rank(
    config: "Config", on_joined: Callable[["Rank"], None] | None = None
) -> AbstractContextManager["Rank"]:
    """Patch and import Megatron, and join the other ranks.

    `on_joined` runs before the layout's groups are made, which ranks that disagree would hang in.
    """
    from launcher.devices.rank import running_rank

    return running_rank(config, on_joined)
