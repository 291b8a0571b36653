"""What the devices are, and which kernels they were given."""

import os
from typing import Any

import psutil
import torch

from launcher.devices import guess_device
from launcher.devices.hardware import GPUS_BY_TASK, device_name, find_device, has_bf16, why_no_fp8
from launcher.devices.kernels import kernels_for
from launcher.devices.kernels.fp8 import fp8_kernels_for
from launcher.devices.precision import compute_dtype, precision_on
from launcher.engine.rank import Rank
from launcher.errors import UserError
from launcher.launch.processes import usable_cores
from launcher.optim.kernels import update_outcomes
from launcher.schema import Config
from launcher.train.monitor.throughput import peak_teraflops


def describe(config: Config, ranks: int) -> dict[str, Any]:
    # A scheduler's promise of a device for each task does not hold for ranks that we start.
    for name in GPUS_BY_TASK:
        os.environ.pop(name, None)
    device = find_device(config.train.device, 0, ranks)
    lacking = {}
    if device.type != "cpu" and not has_bf16(device):
        lacking["bf16"] = "this device has no bf16 arithmetic"
    if why := why_no_fp8(device):
        lacking["fp8"] = why
    if config.train.precision in lacking:
        raise UserError(f"train.precision: {lacking[config.train.precision]}")
    return {
        "device": device.type,
        "devices": devices_of(device.type),
        "driver": guess_device("auto"),
        "versions": _cuda_versions() if device.type == "cuda" else {},
        "precision": precision_on(device, config.train.precision),
        "lacking": lacking,
    }


def devices_of(kind: str) -> list[dict[str, Any]]:
    if kind == "cpu":
        name = f"{usable_cores()} cores, {device_name(torch.device(kind))}"
        return [{"name": name, "memory_bytes": psutil.virtual_memory().total}]
    module = torch.get_device_module(kind)
    found = map(module.get_device_properties, range(module.device_count()))
    return [{"name": each.name, "memory_bytes": each.total_memory} for each in found]


def _cuda_versions() -> dict[str, str]:
    versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    if torch.distributed.is_nccl_available():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def start(config: Config, rank: Rank) -> float:
    """The device's TFLOP/s. To get here, Megatron was patched and imported, and made its groups."""
    rank.barrier()
    return peak_teraflops(rank.device, "auto")


def kernel_outcomes(
    config: Config, rank: Rank, precisions: list[str]
) -> dict[str, list[dict[str, Any]]]:
    """The layers' fast kernels in each precision, and the optimizers' under "update"."""
    found = {
        precision: list(kernels_for(rank.device, compute_dtype(precision, rank.device)).outcomes)
        for precision in precisions
    }
    if "fp8" in found:
        found["fp8"] += fp8_kernels_for(rank.device).outcomes
    found["update"] = update_outcomes(rank.device.type)
    return {use: [outcome._asdict() for outcome in outcomes] for use, outcomes in found.items()}
