"""Which of the layers' fast kernels this machine can use, and why not the others."""

import torch

from launcher.devices.choosing import Outcome
from launcher.devices.hardware import find_device
from launcher.devices.kernels import kernels_for
from launcher.devices.precision import compute_dtype


def report() -> list[Outcome]:
    device = find_device("auto")
    outcomes = kernels_for(device, compute_dtype("auto", device)).outcomes
    if device.type == "cpu":
        in_bf16 = kernels_for(device, torch.bfloat16).outcomes
        outcomes = tuple(map(_in_either_precision, outcomes, in_bf16))
    elsewhere = {
        "cuda": "CUDA kernels (flash attention, Transformer Engine, Apex)",
        "npu": "NPU kernels (torch_npu)",
    }
    return [
        *outcomes,
        *(
            Outcome(name, False, f"no {kind.upper()} device")
            for kind, name in elsewhere.items()
            if kind != device.type
        ),
    ]


def _in_either_precision(in_fp32: Outcome, in_bf16: Outcome) -> Outcome:
    """A CPU trains in both, with other kernels in each."""
    if in_fp32 == in_bf16:
        return in_fp32
    active, broken = in_fp32.active or in_bf16.active, in_fp32.broken or in_bf16.broken
    if not active:
        why = f"in fp32, {in_fp32.why}; in bf16, {in_bf16.why}"
    elif in_fp32.active:
        why = f"in fp32; in bf16, {in_bf16.why}" if broken else "in fp32"
    else:
        why = f"in bf16; in fp32, {in_fp32.why}" if broken else "in bf16"
    return Outcome(in_fp32.name, active, why, broken)
