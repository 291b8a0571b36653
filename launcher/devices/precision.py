"""The types that `train.precision` and `export --dtype` name."""

import torch

from launcher.devices.hardware import has_bf16, why_no_fp8
from launcher.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def precision_on(device: torch.device, precision: str) -> str:
    """What `train.precision` comes to on this device."""
    if precision == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    return precision


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Of the weights and activations. Under fp8 only the factors of matmuls are narrower."""
    return torch.bfloat16 if precision == "fp8" else DTYPES[precision_on(device, precision)]


def require_precision(precision: str, device: torch.device) -> None:
    if precision == "fp8" and (why := why_no_fp8(device)):
        raise UserError(f"train.precision: {why}. Use train.precision=auto.")
