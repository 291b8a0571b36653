"""Has torch.compile write an H100's kernels for code on CPU tensors, and note their launches.

It reaches into Inductor, whose internals change. It is written for torch 2.14.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch.utils import _pytree as pytree
from torch.utils import _triton

from benchmarks.kernels.counting import Call, Counter, bytes_of
from benchmarks.kernels.machine_code import TritonKernel

H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
    gcnArchName="",
)
CUDA = torch.device("cuda:0")


class _Written(BaseException):
    """Carries a graph's code out of Inductor, before that would load it onto a device."""


def _stop_with_code(graph: GraphLowering) -> None:
    raise _Written(graph.codegen()[0].value, graph.constants)


@contextmanager
def _on_cuda(module: torch.fx.GraphModule, inputs: list[Any]) -> Iterator[None]:
    """The graph's fake tensors are shared with the compiler's earlier stages, so they move back."""
    values = [inputs, *(node.meta.get("val") for node in module.graph.nodes)]
    tensors = [each for each in pytree.tree_leaves(values) if isinstance(each, Tensor)]
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    module.recompile()
    for tensor in tensors:
        tensor.fake_device = CUDA
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.fake_device = torch.device("cpu")


class _Launcher:
    """Stands in for a loaded kernel."""

    def __init__(self, name: str, source: str, **unused: Any) -> None:
        self.name, self.kernel = name, TritonKernel(name, source)

    def run(self, *arguments: Any, **options: Any) -> None:
        named = zip(self.kernel.argument_names, arguments, strict=False)
        tensors = {name: each for name, each in named if isinstance(each, Tensor)}
        moved = sum(bytes_of(each) * (1 + ("in_out" in name)) for name, each in tensors.items())
        Counter.note(Call(self.name, 1, moved, self.kernel, tensors))


def _runnable(code: str, constants: dict[str, Tensor]) -> Callable[..., Any]:
    """Inductor's own Python around the kernels, with its tensors on the CPU."""
    code = code.replace("async_compile.triton(", "_Launcher(")
    code = code.replace("empty_strided_cuda(", "empty_strided_cpu(")
    code = re.sub(
        r"torch\.cuda\._DeviceGuard\(0\)|torch\.cuda\.set_device\(0\)", "ExitStack()", code
    )
    code = code.replace("get_raw_stream(0)", "None")
    code = code.replace("device(type='cuda', index=0)", "device(type='cpu')")
    names: dict[str, Any] = {"__name__": "graph", "_Launcher": _Launcher, "ExitStack": ExitStack}
    exec(code, names)
    names |= constants
    return make_boxed_func(lambda *arguments: names["call"](list(arguments)))


def _compile_graph(module: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
    with _on_cuda(module, inputs):
        try:
            compile_fx.compile_fx_inner(module, inputs, **options)
        except _Written as written:
            return _runnable(*written.args)
    # A graph of views alone has no code.
    return make_boxed_func(module.forward)


@contextmanager
def compiling_for_h100() -> Iterator[None]:
    fields = {name: getattr(H100, name) for name in DeviceProperties._fields if hasattr(H100, name)}
    properties = DeviceProperties(type="cuda", index=0, cc=90, **fields)
    replacements = [
        (torch.cuda, "get_device_properties", lambda *device: H100),
        (torch.cuda, "get_device_capability", lambda *device: (H100.major, H100.minor)),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "is_bf16_supported", lambda **options: True),
        (torch.cuda, "_lazy_init", lambda: None),
        (DeviceProperties, "create", lambda device: properties),
        (_triton, "has_triton", lambda: True),
        (_triton, "triton_hash_with_backend", lambda: "sm_90"),
        (scheduler, "has_triton", lambda: True),
        (compile_fx, "_warn_tf32_disabled", lambda: None),
        (compile_fx, "_check_triton_bf16_support", lambda graph: None),
        (compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=_compile_graph)),
        (GraphLowering, "compile_to_module", _stop_with_code),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        # A cache would keep these graphs for real runs on the CPU.
        stack.enter_context(config.patch(compile_threads=1, force_disable_caches=True))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        yield
