"""What a real backend gets from C++, and a dispatch mode does not see."""

import torch

from torch_npu import npu
from torch_npu._memory import is_on_device, is_pinned, pinned

_plain_tolist, _plain_tensor, _plain_apply = (
    torch.Tensor.tolist,
    torch.tensor,
    torch.nn.Module._apply,
)
_plain_device, _plain_to = torch.Tensor.device, torch.Tensor.to


def _tolist(tensor):
    return _plain_tolist(tensor.cpu() if is_on_device(tensor) else tensor)


def tensor(data, *args, device=None, requires_grad=False, pin_memory=False, **kwargs):
    values = _plain_tensor(data, *args, **kwargs)
    return (values if device is None else values.to(device)).requires_grad_(requires_grad)


def _device(tensor):
    if is_on_device(tensor):
        return torch.device("npu", npu.current_device())
    return _plain_device.__get__(tensor)


def _to(tensor, *args, **kwargs):
    """Tensors carry index 0 on every rank, but going to the rank's own device must not copy."""
    if args and isinstance(args[0], torch.device) and args[0] == tensor.device:
        args = (_plain_device.__get__(tensor), *args[1:])
    return _plain_to(tensor, *args, **kwargs)


def _apply(module, function, recurse=True):
    """Moving a module keeps each parameter's attributes, as it does on a real device."""
    parameters = module._parameters
    before = {name: vars(each) for name, each in parameters.items() if each is not None}
    _plain_apply(module, function, recurse)
    for name, attributes in before.items():
        vars(parameters[name]).update(attributes)
    return module


def install():
    torch.tensor = tensor
    torch.Tensor.tolist = _tolist
    torch.Tensor.to = _to
    torch.Tensor.device = property(_device)
    torch.Tensor.is_npu = property(lambda tensor: _plain_device.__get__(tensor).type == "npu")
    torch.Tensor.npu = lambda tensor, device=None, non_blocking=False: tensor.to(
        "npu", non_blocking=non_blocking
    )
    torch.Tensor.pin_memory = lambda tensor, device=None: pinned(tensor)
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.nn.Module.npu = lambda module, device=None: module.to("npu")
    torch.nn.Module._apply = _apply
