"""torch_npu's profiler. It has no `key_averages`, and its results are files."""

from torch_npu.profiler.profiler import (
    ProfilerAction,
    ProfilerActivity,
    profile,
    tensorboard_trace_handler,
)

__all__ = ["ProfilerAction", "ProfilerActivity", "profile", "tensorboard_trace_handler"]
