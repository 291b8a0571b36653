"""A stand-in for torch_npu: a device named "npu" that computes in host memory.

It follows torch_npu 2.13 and its operators' documented limits for Atlas A2, quirks included. It has
no streams and none of the hardware's rounding, so passing on it is not having run on an NPU.
tests/support/stand_in.py shows how to use it.
"""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from torch_npu import npu

_setup_privateuseone_for_python_backend("npu", npu)
# The device's operators are a dispatch mode, which belongs to the thread that entered it.
torch.autograd.set_multithreading_enabled(False)

from torch_npu import _dispatch, _hccl, _records, _tensor_methods  # noqa: E402
from torch_npu._operators import (  # noqa: E402
    npu_fusion_attention,
    npu_geglu,
    npu_grouped_matmul,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_fusion_attention",
    "npu_geglu",
    "npu_grouped_matmul",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
]

_dispatch.OnHost().__enter__()
_tensor_methods.install()
_hccl.register()
_records.report_at_exit()
