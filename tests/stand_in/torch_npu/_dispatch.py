"""Runs each of torch's operators on the host, after refusing what a real device refuses."""

from contextlib import nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_npu import _hccl, npu
from torch_npu._memory import Crossing, is_on_device, pinned
from torch_npu._records import note_operator, note_sync

aten = torch.ops.aten
COPIES = (aten.copy_, aten._foreach_copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Their result, or its shape, depends on values that only the device has.
READ_VALUES = (
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select),
    *(aten.bincount, aten._unique2, aten.unique_consecutive),
    # Off CUDA it reads the offsets, and runs a matmul for each group.
    aten._grouped_mm,
)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    return value


@cache
def _draws_numbers(operator):
    return torch.Tag.nondeterministic_seeded in operator.tags


def _check_devices(operator, args, kwargs, tensors):
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")
    if operator.overloadpacket in COPIES or not any(map(is_on_device, tensors)):
        return
    # Indices may be on the host, and so may a single number that is only read.
    operands = [args[0], *args[2:3]] if operator.overloadpacket in INDEXING else tensors
    writes_to_host = operator._schema.is_mutable and not is_on_device(kwargs.get("out", tensors[0]))
    if writes_to_host or any(each.dim() and not is_on_device(each) for each in operands):
        raise RuntimeError(f"{operator}: expected all tensors on one device, but found npu and cpu")


def _waits_for_device(operator, args, kwargs, result_on_device):
    kind = operator.overloadpacket
    if kind is aten._to_copy:
        return is_on_device(args[0]) != result_on_device and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        return is_on_device(args[0]) != is_on_device(args[1]) and not any(args[2:])
    if kind in INDEXING:
        indices = list(_tensors(args[1]))
        # Writing one number through a mask is a masked_fill.
        fills = len(args) > 2 and len(indices) == 1 and not is_on_device(args[2])
        return any(not is_on_device(each) or (each.dtype == torch.bool) > fills for each in indices)
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return kind in READ_VALUES


class OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        pins = kwargs.pop("pin_memory", None)
        tensors = list(_tensors((*args, *kwargs.values())))
        if operator.namespace == "c10d":
            _hccl.check_collective(operator, args, tensors)
        asked, uses_device = kwargs.get("device"), any(map(is_on_device, tensors))
        result_on_device = uses_device if asked is None else asked.type == "npu"
        if not (uses_device or result_on_device):
            result = operator(*args, **kwargs)
            return pinned(result) if pins else result
        if operator is aten._has_compatible_shallow_copy_type.default:
            return True
        _check_devices(operator, args, kwargs, tensors)
        note_operator(operator._schema.name)
        if operator is aten._scaled_mm.default and "Ascend950" not in npu.get_device_name():
            raise RuntimeError("_scaled_mm: this chip is older than Ascend950")
        if _waits_for_device(operator, args, kwargs, result_on_device):
            note_sync(operator.overloadpacket.__name__)
        if asked is not None:
            kwargs["device"] = torch.device("cpu")
        if operator is aten._to_copy.default and result_on_device:
            # The device has no fp64, and such a cast gives fp32 with a warning at most.
            is_double = kwargs.get("dtype") == torch.float64 and uses_device
            kwargs |= {"dtype": torch.float32} if is_double else {}
        return _run(operator, args, kwargs, result_on_device)


def _run(operator, args, kwargs, result_on_device):
    crossing, given = Crossing(), {}

    def to_host(tensor):
        host_tensor = crossing.to_host(tensor) if is_on_device(tensor) else tensor
        given[id(host_tensor)] = tensor
        return host_tensor

    def to_device(host_tensor):
        if (tensor := given.get(id(host_tensor))) is None:
            return crossing.to_device(host_tensor) if result_on_device else host_tensor
        if tensor.shape != host_tensor.shape or tensor.stride() != host_tensor.stride():
            crossing.to_device(host_tensor, into=tensor)
        return tensor

    host_args = _mapped(to_host, args)
    host_kwargs = {name: _mapped(to_host, value) for name, value in kwargs.items()}
    with npu.random.drawing_on_host() if _draws_numbers(operator) else nullcontext():
        return _mapped(to_device, operator(*host_args, **host_kwargs))
