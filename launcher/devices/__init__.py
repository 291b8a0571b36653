"""What CPU, CUDA and NPU each need. Importing this package does not import torch."""

import os
from importlib.util import find_spec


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
