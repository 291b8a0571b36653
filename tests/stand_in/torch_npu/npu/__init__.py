"""`torch.npu`. transfer_to_npu copies the names of `__all__` over those of `torch.cuda`."""

import os
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from torch_npu._memory import Usage, capacity
from torch_npu._records import Timeline, note_sync
from torch_npu.npu import random
from torch_npu.npu.random import get_rng_state, manual_seed, manual_seed_all, set_rng_state

__all__ = [
    *("Event", "Stream", "current_stream", "stream", "synchronize", "is_current_stream_capturing"),
    *("is_available", "is_initialized", "device_count", "current_device", "set_device"),
    *("get_device_name", "get_device_properties", "get_device_capability", "is_bf16_supported"),
    *("get_amp_supported_dtype", "empty_cache", "mem_get_info", "reset_peak_memory_stats"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *random.__all__,
]
_ = get_rng_state, manual_seed, manual_seed_all, set_rng_state

_current_index = 0


class Event:
    """Work is done when its call returns, so only the host's waits are worth recording."""

    def __init__(self, enable_timing=False, **kwargs):
        self.is_timed = enable_timing

    def record(self, stream=None):
        self.tick = Timeline.issued

    def wait(self, stream=None):
        pass

    def query(self):
        return self.tick <= Timeline.done

    def elapsed_time(self, end_event):
        assert self.is_timed and end_event.is_timed
        if not end_event.query():
            note_sync("elapsed_time")
        return float(end_event.tick - self.tick)

    def synchronize(self):
        note_sync("synchronize")


class Stream(Event):
    def record_event(self, event=None):
        return event or Event()

    wait_event = wait_stream = Event.wait


current_stream, stream = Stream, nullcontext


def synchronize(device=None):
    note_sync("synchronize")


def is_current_stream_capturing():
    return False


def device_count():
    count = int(os.environ.get("STAND_IN_DEVICES", 1))
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is None:
        return count
    return sum(int(index) < count for index in visible.split(",") if index)


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def current_device():
    return _current_index


def set_device(device):
    global _current_index
    index = device if isinstance(device, int) else torch.device(device).index
    if not 0 <= index < device_count():
        raise RuntimeError(f"Invalid device ID {index}")
    _current_index = index


def get_device_name(device_name=None):
    return "Stand-in for Ascend910B3"


def get_device_properties(device_name=None):
    """Unlike CUDA's, they have no architecture."""
    return SimpleNamespace(name=get_device_name(), total_memory=capacity(), major=None, minor=None)


def get_device_capability(device=None):
    if text := os.environ.get("TORCH_NPU_DEVICE_CAPABILITY"):
        return tuple(map(int, text.split(".")))
    warnings.warn("TORCH_NPU_DEVICE_CAPABILITY is not set.", stacklevel=1)
    return None


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def empty_cache():
    pass


def mem_get_info(device=None):
    return capacity() - Usage.allocated, capacity()


def memory_allocated(device=None):
    return Usage.allocated


def max_memory_allocated(device=None):
    return Usage.peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device=None):
    Usage.peak = Usage.allocated
