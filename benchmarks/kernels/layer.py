"""One layer of a real run, with CUDA's choice of kernels, on CPU tensors that hold no values."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import our_loop
from benchmarks.kernels.counting import Call, Counter
from benchmarks.kernels.inductor import compiling_for_h100
from launcher.devices.kernels import cpu, cuda, fp8, kernels_for
from launcher.devices.kernels.fallback import without_fallbacks
from launcher.engine import rank
from launcher.planning.activation_memory import CHUNK_ELEMENTS

# A load counts if its tensor has this many values. A scale for each row, say, is rightly narrow.
LARGE = 1 << 16
WIDEST_LOAD = 16


class BuiltKernel(NamedTuple):
    """With the block sizes that load best, among those that the autotuner would choose from."""

    name: str
    parts: set[str]
    load_bytes: int
    divides_in_64_bits: bool


class Tally(NamedTuple):
    launches: int
    bytes_moved: int
    built: list[BuiltKernel]


class CountedLayer(NamedTuple):
    calls: list[Call]
    rope_tables: list[Tensor]


class _CountedError(Exception):
    """Ends the pass, whose values mean nothing from there on."""


class _EarlierLayers(torch.autograd.Function):
    """They take the input's gradient as it is. For a leaf, autograd might copy it."""

    @staticmethod
    def forward(context: Any, hidden: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> None:
        return None


def _fused_rms_norm(hidden: Tensor, shape: Any, weight: Tensor, epsilon: float) -> Tensor:
    """What torch's `rms_norm` calls on CUDA."""
    return torch.ops.aten._fused_rms_norm(hidden, shape, weight, epsilon)[0]


def _flash_attention(*heads: Tensor, is_causal: bool, scale: float, **unused: Any) -> Tensor:
    """What torch's attention calls on CUDA, where it does not take cuDNN's."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    return attend(*heads, is_causal=is_causal, scale=scale)[0]


def _untried_fp8_kernels(candidates: Any, device: torch.device) -> fp8.Fp8Kernels:
    loaded = {each.operation: each.load(torch.bfloat16) for each in fp8.CUDA_CANDIDATES}
    return fp8.Fp8Kernels(**loaded)


@contextmanager
def as_on_an_h100() -> Iterator[None]:
    """Without Transformer Engine, Apex and flash-attn."""
    select = rank.select_patches

    def with_compiled_helpers(*arguments: Any) -> list[Any]:
        return [each for each in select(*arguments) if each.name != "no_compiled_helpers"]

    with compiling_for_h100(), without_fallbacks(), ExitStack() as stack:
        # Where a device has no kernel for it, torch takes the operator apart before we see it.
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_fused_rms_norm", lambda *arguments: NotImplemented, "CPU")
        for owner, name, replacement in (
            (cpu, "CANDIDATES", cuda.CANDIDATES),
            (fp8, "choose", _untried_fp8_kernels),
            (rank, "select_patches", with_compiled_helpers),
            (functional, "rms_norm", _fused_rms_norm),
            (functional, "scaled_dot_product_attention", _flash_attention),
        ):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def count_layer(sections: dict[str, Any]) -> CountedLayer:
    """Forward and backward of the first layer, in a pass that is not the step's first."""
    counted = []
    with as_on_an_h100(), our_loop("cpu", sections) as loop:
        (chunk,) = loop.state.chunks
        layer = chunk.decoder.layers[0]
        forward, compiled = layer.forward, chunk.compiled_layers

        def count(hidden_states: Tensor, **options: Any) -> None:
            for _ in range(2):
                upstream, leaf = (hidden_states.new_empty(hidden_states.shape) for _ in range(2))
                hidden = _EarlierLayers.apply(leaf.requires_grad_())
                with Counter() as counter:
                    forward(hidden, **options)[0].backward(upstream)
            if compiled is not None and not all(each.active for each in compiled.outcomes()):
                raise RuntimeError(f"The layer did not compile: {compiled.outcomes()}")
            ropes = options["packed_seq_params"].ropes.by_key.values()
            tables = [table for cos_and_sin in ropes for table in cos_and_sin]
            counted.append(CountedLayer(counter.calls, tables))
            raise _CountedError

        layer.forward = count
        if compiled is not None:
            # Its trial would compare values.
            compiled.begin_pass = lambda *arguments: None
            compiled.has_collectives = True  # so that a failure is raised, and has no fallback
        with suppress(_CountedError):
            loop.passes.train(next(loop.data.train_steps()), step=1, loss_scale=1.0)
    return counted[0]


def _tally(calls: list[Call], parts_of: Callable[[Call], set[str]], large_from: int) -> Tally:
    built = []
    for call in (call for call in calls if call.kernel is not None):
        # A kernel that visits far fewer places than a tensor has only looks some values up.
        sizes = range(large_from, 8 * call.kernel.places)
        large = [name for name, tensor in call.tensors.items() if tensor.numel() in sizes]
        choices = [
            BuiltKernel(
                call.name,
                parts_of(call),
                min([WIDEST_LOAD, *(build.load_bytes.get(name, WIDEST_LOAD) for name in large)]),
                build.divides_in_64_bits,
            )
            for build in call.kernel.builds
        ]
        built.append(max(choices, key=lambda choice: choice.load_bytes))
    launches, moved = sum(call.launches for call in calls), sum(call.bytes_moved for call in calls)
    return Tally(launches, moved, built)


def tally_layer(sections: dict[str, Any]) -> Tally:
    calls, rope_tables = count_layer(sections)
    tables = {table.data_ptr() for table in rope_tables}

    def parts_of(call: Call) -> set[str]:
        tensors, source = call.tensors.values(), call.kernel.source
        found = {
            "rope": any(tensor.data_ptr() in tables for tensor in tensors),
            "SwiGLU": "silu" in call.name or "tl.sigmoid" in source or "silu" in source,
            "casts to FP8": ".to(tl.float8" in source,
        }
        return {part for part, is_in_it in found.items() if is_in_it}

    return _tally(calls, parts_of, LARGE)


def tally_loss(vocab_size: int) -> Tally:
    """On one chunk of logits, with its gradient."""
    rows = CHUNK_ELEMENTS["cuda"] // vocab_size
    logits = torch.empty(rows, vocab_size, dtype=torch.bfloat16)
    labels, weights = torch.empty(rows, dtype=torch.long), torch.empty(rows)
    with as_on_an_h100():
        loss = kernels_for(logits.device, logits.dtype).softmax_loss_
        with Counter() as counter:
            loss(logits, labels, weights)
    # Beside the logits it reads only statistics, a five-hundredth of their size.
    return _tally(counter.calls, lambda call: {"the loss"}, large_from=logits.numel())
