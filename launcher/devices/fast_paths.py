"""Which of the layers' fast kernels this machine can use, and why not the others."""

from launcher.devices.choosing import Outcome
from launcher.devices.hardware import find_device
from launcher.devices.kernels import kernels_for
from launcher.devices.precision import compute_dtype


def report() -> list[Outcome]:
    device = find_device("auto")
    outcomes = kernels_for(device, compute_dtype("auto", device)).outcomes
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
