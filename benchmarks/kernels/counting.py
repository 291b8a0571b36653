"""Counts the kernels that code would launch on an H100. It computes nothing: results are empty."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

# Operators that launch more than one kernel. All others count as one, and views as none.
SEVERAL_LAUNCHES = {
    # FlashAttention-2: the rows' dot products, the gradients, the queries' gradient to 16 bits, and
    # the sums of the keys' and the values' gradients over their query heads.
    "_scaled_dot_product_flash_attention_backward": 5,
    # The input's gradient, and the weight's.
    "_fused_rms_norm_backward": 2,
    # One kernel lays out the groups.
    "_grouped_mm": 2,
    "_scaled_grouped_mm": 2,
    "_scaled_grouped_mm_v2": 2,
    # The indices, then CUB's radix sort: a histogram, its scan, and a pass for each of four bytes.
    "sort": 7,
    # CUB's scan clears its state first.
    "cumsum": 2,
    # These copy their input, and then write to the copy.
    "scatter": 2,
    "scatter_add": 2,
    "index_add": 2,
    "index_put": 2,
    "masked_fill": 2,
    # These fill their result, and then write to part of it.
    "constant_pad_nd": 2,
    "slice_backward": 2,
    "select_backward": 2,
}
# They only reserve or name memory.
NO_LAUNCH = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
NO_LAUNCH += ("_unsafe_view", "_reinterpret_tensor", "set_", "resize_", "unsqueeze_", "squeeze_")
# They take only a shape or a type from their first argument, or overwrite it.
DO_NOT_READ = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones")


@dataclass(frozen=True)
class Call:
    """One call of an operator, or of a kernel that Inductor wrote."""

    name: str
    launches: int
    bytes_moved: int
    # A `TritonKernel`, and its tensors by their names in it.
    kernel: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)


def _tensors_in(tree: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor)]


def bytes_of(tensor: Tensor) -> int:
    """What is broadcast counts once."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.itemsize


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _empty_results(operator: Any, arguments: Any, options: dict[str, Any]) -> Any:
    if operator._schema.is_mutable:
        return options.get("out", arguments[0])
    if "device" in options:
        options = options | {"device": "meta"}
    on_meta = pytree.tree_map_only(Tensor, lambda each: _like(each, "meta"), (arguments, options))
    results = operator(*on_meta[0], **on_meta[1])
    return pytree.tree_map_only(Tensor, lambda each: _like(each, "cpu"), results)


class Counter(TorchDispatchMode):
    """Inside it, each operator on CPU tensors is noted in `calls` in place of being run."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So that torch.compile still compiles, and only its result runs in here."""
        return True

    @staticmethod
    def note(call: Call) -> None:
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, Counter):
                mode.calls.append(call)

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, options = operator.overloadpacket.__name__, options or {}
        if operator.namespace == "launcher":
            # A closed operator counts as all that it runs.
            with self:
                key = torch.DispatchKey.CompositeExplicitAutograd
                return operator._op_dk(key, *arguments, **options)
        if name != "_fused_rms_norm":  # which CUDA has a kernel for
            # Inside a closed operator, torch has not yet taken the composite ones apart.
            with self:
                if (results := operator.decompose(*arguments, **options)) is not NotImplemented:
                    return results
        if operator.is_view or name in NO_LAUNCH or operator.namespace == "profiler":
            return operator(*arguments, **options)
        results = _empty_results(operator, arguments, options)
        read = _tensors_in(
            (arguments[name in DO_NOT_READ :], [options[key] for key in options if key != "out"])
        )
        moved = sum(map(bytes_of, read + _tensors_in(results)))
        self.calls.append(Call(name, SEVERAL_LAUNCHES.get(name, 1), moved))
        return results
