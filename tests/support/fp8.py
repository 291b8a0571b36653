"""Holds FP8 matmuls on the CPU, which takes nearly anything, to what CUDA would take."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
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


def scaled_grouped_mm(left, right, left_scales, right_scales, *, offs, out_dtype):
    """Hopper's kernel, which no CPU has. torch's own shape function checks all but the groups."""
    tensors = (left, right, left_scales, right_scales, offs)
    shapes = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors
    ]
    aten._scaled_grouped_mm(*shapes, out_dtype=out_dtype)
    assert left.shape[-1] % 16 == right.shape[-2] % 16 == right.shape[-1] % 16 == 0
    groups = [slice(*bounds) for bounds in pairwise([0, *offs.tolist()])]
    # fp64, by which AsOnCuda knows these matmuls from those of a model.
    left, right = left.double(), right.double()
    if right.dim() == 3:
        parts = zip(groups, right, right_scales, strict=True)
        products = [
            left[rows] @ each * left_scales[rows, None] * scale for rows, each, scale in parts
        ]
        return torch.cat(products).to(out_dtype)
    # GroupMMCommon.cuh asserts this on the device.
    assert all(each.stop > each.start and each.stop % 16 == 0 for each in groups)
    assert groups[-1].stop <= len(right)
    parts = zip(
        groups, left_scales.chunk(len(groups)), right_scales.chunk(len(groups)), strict=True
    )
    return torch.stack([left[:, k] @ right[k] * a[:, None] * b for k, a, b in parts]).to(out_dtype)


@contextmanager
def hoppers_kernels():
    """CUDA's candidates for FP8 pass their trials, and serve the CPU. Nothing is compiled."""
    from launcher.devices.kernels import fp8

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
        patch.setattr(torch, "compile", lambda function, **options: function)
        patch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        patch.setattr(fp8, "optional_module", lambda name: None)
        cpu = torch.device("cpu")
        kernels = fp8.choose(fp8.CUDA_CANDIDATES, cpu)
        assert all(outcome.active for outcome in kernels.outcomes), kernels.outcomes
        patch.setattr(fp8, "choose", lambda *_: kernels)
        fp8.fp8_kernels_for.cache_clear()
        try:
            yield
        finally:
            fp8.fp8_kernels_for.cache_clear()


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
            if left.dtype != torch.float64:
                self.wider.append((*left.shape, right.shape[-1]))
        elif kind is aten._to_copy and kwargs.get("dtype") in (E4M3, E5M2):
            self.casts.append(tuple(args[0].shape))
        elif operator.namespace == "c10d":
            sent = [each for each in args if isinstance(each, torch.Tensor)]
            assert all(each.dtype not in (E4M3, E5M2) for each in sent), "send it as bytes"
        return operator(*args, **kwargs)
