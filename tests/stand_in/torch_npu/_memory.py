"""Device tensors, and the host memory behind them."""

import os

import torch

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Usage:
    allocated = peak = 0


def capacity():
    return int(os.environ.get("STAND_IN_MEMORY_BYTES", 64 << 30))


class _Allocation:
    """Lives as long as its device storage."""

    size = 0

    def __init__(self, host_storage):
        size = host_storage.nbytes()
        if Usage.allocated + size > capacity():
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {size} bytes (NPU 0; {capacity()} bytes "
                f"total capacity; {Usage.allocated} bytes already allocated)."
            )
        self.host_storage, self.size = host_storage, size
        Usage.allocated += size
        Usage.peak = max(Usage.peak, Usage.allocated)

    def __del__(self, usage=Usage):
        usage.allocated -= self.size


def pinned(tensor):
    tensor.untyped_storage().was_pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "was_pinned")


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.is_npu


class Crossing:
    """Carries one operator's tensors to the host and back, so that views stay views."""

    def __init__(self):
        self._storages = {}

    def to_host(self, tensor):
        storage = tensor.untyped_storage()
        host_storage = storage.allocation.host_storage
        self._storages[host_storage._cdata] = storage
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(host_storage, *geometry)

    def to_device(self, host_tensor, into=None):
        """`into` is the device tensor that an operator has written to, and perhaps resized."""
        host_storage = host_tensor.untyped_storage()
        storage = self._storages.get(host_storage._cdata)
        if storage is None or storage.nbytes() != host_storage.nbytes():
            # torch gives a device written in Python one index. A process uses one, so that serves.
            storage = torch._C._construct_storage_from_data_pointer(
                host_storage.data_ptr(), torch.device("npu", 0), host_storage.nbytes()
            )
            storage.allocation = _Allocation(host_storage)
            self._storages[host_storage._cdata] = storage
        if into is None:
            into = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype)
        geometry = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        set_storage.redispatch(_CPU_KERNELS, into, storage, *geometry)
        return into
