"""Holds FP8 matmuls on the CPU, which takes nearly anything, to what CUDA would take."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def require_cudas_conditions(left, right, left_scale, right_scale, out_dtype):
    """Those of torch's ScaledBlas.cpp, for one scale a tensor."""
    assert (left.dtype, right.dtype) in {(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)}
    assert left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0]
    assert right.shape[0] % 16 == right.shape[1] % 16 == 0
    assert left.stride() == (left.shape[1], 1), "the left factor must be row-major"
    assert right.stride() == (1, right.shape[0]), "the right factor must be column-major"
    assert left.data_ptr() % 16 == right.data_ptr() % 16 == 0
    for scale in (left_scale, right_scale):
        assert (scale.dtype, scale.numel()) == (torch.float32, 1)
    assert out_dtype in (torch.bfloat16, torch.float16, torch.float32)


class AsOnCuda(TorchDispatchMode):
    """It notes each matmul's types and sizes, and the shape of each tensor that is cast to FP8."""

    def __init__(self):
        super().__init__()
        self.in_fp8, self.wider, self.casts = [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        if kind is aten._scaled_mm:
            out_dtype = args[6] if len(args) > 6 else kwargs["out_dtype"]
            require_cudas_conditions(*args[:4], out_dtype)
            self.in_fp8.append((args[0].dtype, out_dtype, *args[0].shape, args[1].shape[1]))
        elif kind in (aten.mm, aten.addmm, aten.addmm_, aten._grouped_mm):
            left, right = args[1:3] if kind in (aten.addmm, aten.addmm_) else args[:2]
            self.wider.append((*left.shape, right.shape[-1]))
        elif kind is aten._to_copy and kwargs.get("dtype") in (E4M3, E5M2):
            self.casts.append(tuple(args[0].shape))
        elif operator.namespace == "c10d":
            sent = [each for each in args if isinstance(each, torch.Tensor)]
            assert all(each.dtype not in (E4M3, E5M2) for each in sent), "send it as bytes"
        return operator(*args, **kwargs)
