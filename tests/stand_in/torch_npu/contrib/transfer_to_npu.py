"""Importing this redirects CUDA calls to the NPU, for the whole process and for good.

As in the real module: `is_cuda` becomes true of NPU tensors while `device.type` stays "npu",
`torch.cuda` then reports the NPUs as its own, and every warning is switched back on.
"""

import warnings
from functools import wraps

import torch

from torch_npu import npu

FACTORIES = (
    *("arange", "as_tensor", "empty", "empty_like", "empty_strided", "eye", "full", "full_like"),
    *("linspace", "ones", "ones_like", "rand", "rand_like", "randint", "randn", "randn_like"),
    *("randperm", "scalar_tensor", "tensor", "zeros", "zeros_like", "get_device_module"),
)
METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "to")


def _redirected(value, takes_index):
    if isinstance(value, str | torch.device) and "cuda" in str(value):
        return type(value)(str(value).replace("cuda", "npu"))
    return f"npu:{value}" if takes_index and type(value) is int else value


def _redirect(owner, name):
    function = getattr(owner, name)

    @wraps(function)
    def on_npu(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = _redirected(kwargs["device"], takes_index=True)
        return function(*(_redirected(value, name == "to") for value in args), **kwargs)

    setattr(owner, name, on_npu)


warnings.filterwarnings("once")
warnings.warn("torch.cuda.* is replaced with torch.npu.* now.", ImportWarning, stacklevel=1)
for owner, names in ((torch, FACTORIES), (torch.Tensor, METHODS), (torch.nn.Module, ["to"])):
    for name in names:
        _redirect(owner, name)
for ours, theirs in ((npu, torch.cuda), (npu.random, torch.cuda.random)):
    for name in ours.__all__:
        setattr(theirs, name, getattr(ours, name))
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu
