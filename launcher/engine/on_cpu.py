"""What Megatron needs in order to run on a CPU. Only its own modules see these stand-ins."""

import ctypes
import platform
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch

TENSOR_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


class _Overlay(ModuleType):
    """A module with a few names replaced. It copies the rest, so look-ups cost nothing extra."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(vars(module), **replaced)
        self._overlaid = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._overlaid, name)


class _Finished:
    """A stream or event. CPU work is done when its call returns, so nothing waits."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def record_event(self) -> "_Finished":
        return self

    def synchronize(self, *other: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize


def _allocating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def allocate(*arguments: Any, **options: Any) -> torch.Tensor:
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        options.pop("pin_memory", None)
        return factory(*arguments, **options)

    return allocate


@cache
def torch_without_cuda(real_torch: ModuleType) -> ModuleType:
    """A torch for Megatron's modules, whose CUDA calls answer with the CPU."""
    if real_torch is not torch:
        return real_torch  # a submodule of Megatron's that has the same name

    def get_rng_state(device: Any = None) -> torch.Tensor:
        return torch.get_rng_state()

    cuda = _Overlay(
        real_torch.cuda,
        current_device=lambda: "cpu",
        synchronize=lambda *device: None,
        current_stream=_Finished,
        Stream=_Finished,
        Event=_Finished,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=get_rng_state,
        random=_Overlay(real_torch.cuda.random, get_rng_state=get_rng_state),
    )
    factories = {name: _allocating_on_cpu(getattr(real_torch, name)) for name in TENSOR_FACTORIES}
    return _Overlay(real_torch, cuda=cuda, **factories)


def host_copy(original: Any) -> Callable[..., Any]:
    """Stands in for Megatron's copy to the host, which converts only CUDA tensors to arrays."""

    def on_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    return on_host


def gathering_uneven_parts(gather: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An all-gather that pads unequal parts, which gloo would refuse."""

    def gather_padded(
        part: torch.Tensor, group: Any, sizes: Any = None, *arguments: Any, **options: Any
    ) -> torch.Tensor:
        if sizes is None:
            return gather(part, group, sizes, *arguments, **options)
        padded = part.new_zeros(max(sizes), *part.shape[1:])
        padded[: len(part)] = part
        parts = gather(padded, group).unflatten(0, (len(sizes), len(padded)))
        return torch.cat([each[:size] for each, size in zip(parts, sizes, strict=True)])

    return gather_padded


def sharing_equal_groups(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Makes one process group for each set of ranks, however often Megatron asks for it."""
    made: dict[tuple[int, ...], Any] = {}

    def create_once(ranks: list[int], *arguments: Any, **options: Any) -> Any:
        if tuple(ranks) not in made:
            made[tuple(ranks)] = create_group(ranks, *arguments, **options)
        return made[tuple(ranks)]

    return create_once


def keep_freed_memory() -> bool:
    """Stop glibc handing large blocks back to the kernel, which must then zero them every step."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(M_MMAP_MAX, 0) and mallopt(M_TRIM_THRESHOLD, -1))
