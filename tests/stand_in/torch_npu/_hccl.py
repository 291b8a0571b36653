"""HCCL, played by gloo."""

import torch
import torch.distributed as dist

from torch_npu._memory import is_on_device

# What ProcessGroupHCCL reduces before Ascend 950.
REDUCED_TYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
)


def register():
    def make_group(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    # The real one serves "npu" alone. Here its tensors reach gloo as the host's.
    dist.Backend.register_backend("hccl", make_group, devices=["npu", "cpu"])


def check_collective(operator, args, tensors):
    if not dist.is_initialized() or dist.get_backend() != "hccl":
        return
    if operator is not torch.ops.c10d.barrier.default and not all(map(is_on_device, tensors)):
        raise RuntimeError(f"{operator}: No backend type associated with device type cpu")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise RuntimeError(f"{operator}: Tensors must be contiguous")
    if "reduce" in operator.__name__ and tensors[0].dtype not in REDUCED_TYPES:
        raise RuntimeError(f"HCCL {operator}: Unsupported data type {tensors[0].dtype}")
