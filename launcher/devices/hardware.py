"""Which devices this machine has, and why it has none of a kind."""

import logging
import os
import platform
import resource
from importlib import import_module
from typing import NamedTuple

import torch

from launcher.devices import has_driver
from launcher.errors import UserError, first_line

ACCELERATORS = ("cuda", "npu")
# Ada's compute capability.
FIRST_WITH_FP8 = (8, 9)
# What Slurm makes of --gpus-per-task and of --gpu-bind. From 23.11 it sets only the TRES forms.
GPUS_BY_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")

log = logging.getLogger(__name__)


class Found(NamedTuple):
    devices: int
    why_none: str = ""


def look_for(kind: str) -> Found:
    return _look_for_cuda() if kind == "cuda" else _look_for_npu()


def _look_for_cuda() -> Found:
    # Once torch_npu has redirected torch.cuda, it counts the NPUs.
    if hasattr(torch, "npu") and torch.cuda.is_available is torch.npu.is_available:
        return Found(0, "torch_npu has taken CUDA's place")
    if not torch.backends.cuda.is_built():
        return Found(0, "this build of torch has no CUDA")
    if not torch.cuda.is_available():
        return Found(0, "torch finds no GPU, or no driver that suits it")
    return Found(torch.cuda.device_count())


def _look_for_npu() -> Found:
    try:
        count = int(import_module("torch_npu").npu.device_count())
    except Exception as error:  # without its driver, torch_npu raises errors of many kinds
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return Found(0, "torch_npu is not installed")
        return Found(0, f"torch_npu is installed, but fails: {first_line(error)}")
    return Found(count, "" if count else "torch_npu finds no NPU")


def _slurm_shows_each_rank_its_own_gpu() -> bool:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # these ranks share the GPUs of one task
        return False
    per_task, tres_per_task, binding, tres_binding = (os.environ.get(n, "") for n in GPUS_BY_TASK)
    return bool(per_task or binding) or "gpu" in tres_per_task + tres_binding


def find_device(requested: str, local_index: int = 0, local_ranks: int = 1) -> torch.device:
    for kind in ACCELERATORS if requested == "auto" else {requested} - {"cpu"}:
        count, why_none = look_for(kind)
        has_own_device = count == 1 and _slurm_shows_each_rank_its_own_gpu()
        if local_ranks > count > 0 and not has_own_device:
            raise UserError(
                f"parallel.nproc: {local_ranks} ranks, but this node has {count} "
                f"{kind.upper()} device(s). Lower it, or set train.device=cpu."
            )
        if count:
            return torch.device(kind, local_index % count)
        if requested == kind:
            raise UserError(
                f"train.device: no {kind.upper()} device was found: {why_none}. "
                "Use train.device=auto to take what is here."
            )
        if has_driver(kind):
            log.warning("This machine has a driver for %s, but %s.", kind.upper(), why_none)
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return str(torch.get_device_module(device).get_device_properties(device.index).name)


def has_bf16(device: torch.device) -> bool:
    """Whether the accelerator has bf16 arithmetic of its own."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "npu" and bool(torch.get_device_module(device).is_bf16_supported())


def processor_has_bf16() -> bool:
    """Whether it multiplies in bf16 about twice as fast as in fp32, or faster."""
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())


def torch_loops_in_bf16() -> bool:
    """Whether oneDNN has no bf16 for this processor, which leaves torch with plain loops."""
    has_onednn = torch.backends.mkldnn.is_available()
    return not (has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def peak_memory_bytes(device: torch.device) -> int:
    """The most so far: in an accelerator's tensors, or on CPU resident in this process."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return int(torch.get_device_module(device).max_memory_allocated(device))


def why_no_fp8(device: torch.device) -> str | None:
    """None if torch multiplies FP8 matrices here. A CPU does, though slower than in bf16."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < FIRST_WITH_FP8:
            return (
                "fp8 needs a GPU of compute capability 8.9 or above (Ada, Hopper, Blackwell), and "
                f"{torch.cuda.get_device_name(device)} has {major}.{minor}"
            )
    try:
        factor = torch.ones(32, 32, dtype=torch.bfloat16, device=device).to(torch.float8_e4m3fn)
        scale = torch.ones(1, device=device)
        # Reading it waits for the device, which may report its refusal only then.
        torch._scaled_mm(factor, factor.t(), scale, scale, out_dtype=torch.float32)[0, 0].item()
    except RuntimeError as error:
        needs = "Ascend 950 or later" if device.type == "npu" else "torch's scaled_mm"
        return f"fp8 needs {needs}, and an FP8 matmul fails here: {first_line(error).rstrip('.')}"
    return None
