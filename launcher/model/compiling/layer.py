"""One layer through torch.compile, and what must happen around its graph."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from launcher.devices.kernels.compiled import compiled_whole
from launcher.engine.gradient_hooks import record_of
from launcher.errors import UserError
from launcher.model.attention import RowLayout
from launcher.model.experts.router import Router
from launcher.model.linear import fp8, nf4
from launcher.model.linear.weight_gradient import WeightUse

INDUCTOR_OPTIONS = {
    # Dropout draws what plain torch draws.
    "fallback_random": True,
    # On a GPU, kernels that do not depend on each other share a launch.
    "combo_kernels": True,
}
# It would compile a layer again whenever the number of tokens crosses one of its thresholds.
if "triton.mix_order_reduction" in torch._inductor.list_options():
    INDUCTOR_OPTIONS["triton.mix_order_reduction"] = False
# Inductor would otherwise leave them out in silence.
CUDA_GRAPH_OPTIONS = {"triton.cudagraphs": True, "triton.cudagraph_or_error": True}


def _whole_layer(layer: nn.Module, hidden: Tensor, options: dict[str, Any]) -> Any:
    """The layer's output, and the sum of its routers' losses if it has any."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off, as by TORCHDYNAMO_DISABLE")
    output, _ = type(layer).forward(layer, hidden, **options)
    router, losses = getattr(getattr(layer, "mlp", None), "router", None), []
    if isinstance(router, Router):
        losses, router.unattached = router.unattached, []
    return output, sum(losses) if losses else None


@cache
def _compiled(records_cuda_graphs: bool) -> Callable[..., Any]:
    """All layers share it, and those of one kind share its graphs."""
    options = INDUCTOR_OPTIONS | (CUDA_GRAPH_OPTIONS if records_cuda_graphs else {})
    return compiled_whole(_whole_layer, options)


def _token_dimensions(hidden: Tensor, options: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    layout: RowLayout = options["packed_seq_params"]
    by_token = [hidden, options.get("rotary_pos_emb"), layout.natural_order, layout.rank_order]
    by_token += [table for tables in layout.ropes.by_key.values() for table in tables]
    yield from ((each, 0) for each in by_token if each is not None)
    if (padding := options.get("padding_mask")) is not None:
        yield padding, 1
    if layout.samples is not None:
        yield layout.samples.numbers, 0


def _mark_what_varies(hidden: Tensor, options: dict[str, Any], length_varies: bool) -> None:
    """All other sizes stay constants, which the kernels need for their wide loads."""
    layout: RowLayout = options["packed_seq_params"]
    varying = list(_token_dimensions(hidden, options)) if length_varies else []
    if layout.segments is not None:
        varying.append((layout.segments.host_bounds, 1))
        if layout.samples is not None:
            varying.append((layout.samples.spans, 0))
    if layout.spans is not None:
        bounds = layout.spans.segments.host_bounds
        if layout.segments is not None:
            varying += [(bounds, 1), (layout.spans.key_places, 0)]
    for tensor, dim in varying:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


class CompiledLayer:
    """Calls one layer's graph."""

    def __init__(self, layer: Any, length_varies: bool) -> None:
        self.layer, self.length_varies, self.calls = layer, length_varies, 0
        self.trained = [each for each in layer.parameters() if each.requires_grad]
        self.fp8_weights = [each for each in layer.parameters() if fp8.is_used_by(each)]
        for weight in filter(nf4.is_used_by, layer.parameters()):
            # Or a CUDA graph would keep a copy of them.
            for held in weight.nf4_codes, weight.nf4_scales:
                torch._dynamo.mark_static_address(held, guard=False)
        self._recomputing = [
            each for each in layer.modules() if getattr(each, "recomputes_core", 0)
        ]
        # Compiled, attention keeps only its inputs and its output, so there is nothing to gain.
        self.recompute_cores(False)

    def recompute_cores(self, does: bool) -> None:
        for attention in self._recomputing:
            attention.recomputes_core = does

    def plain(self, hidden: Tensor, options: dict[str, Any]) -> Any:
        return type(self.layer).forward(self.layer, hidden, **options)

    def compiled(
        self, hidden: Tensor, options: dict[str, Any], records_cuda_graphs: bool
    ) -> Tensor:
        # Inputs that differ only in these ways would each get a graph of their own.
        options = {name: options[name] for name in sorted(options) if options[name] is not None}
        if hidden.stride()[1:] != (hidden.shape[2], 1) or not hidden.is_contiguous():
            hidden = hidden.clone(memory_format=torch.contiguous_format)
        if hidden.requires_grad != torch.is_grad_enabled():
            hidden = hidden.detach().requires_grad_(torch.is_grad_enabled())
        _mark_what_varies(hidden, options, self.length_varies)
        for parameter in self.trained:
            # The same memory with a new version counter. The buffer's own counts all gradients'
            # changes, and autograd would take a later one for damage to what this call has saved.
            parameter.main_grad = parameter.main_grad.data
            if records_cuda_graphs:  # they write only to tensors that never move
                torch._dynamo.mark_static_address(parameter.main_grad, guard=False)
        fp8.quantise_ahead(self.fp8_weights, torch.is_grad_enabled())
        output, loss = _compiled(records_cuda_graphs)(self.layer, hidden, options)
        return output if loss is None else MoEAuxLossAutoScaler.apply(output, loss)

    def in_a_pass(
        self, hidden: Tensor, options: dict[str, Any], records_cuda_graphs: bool
    ) -> Tensor:
        """The graph adds to `main_grad` in any backward, so one that only measures is refused."""
        output = self.compiled(hidden, options, records_cuda_graphs)
        self.calls += 1
        if not (output.requires_grad and self.trained):
            return output
        use = WeightUse(self.trained[0])

        def check(gradient: Tensor) -> None:
            if not use.is_whole_pass:
                raise UserError(
                    "train.compile: autograd.grad, or a backward with inputs, went through a "
                    "compiled layer, which would add to its weights' gradients. "
                    "Set train.compile=false."
                )
            for parameter in self.trained:
                record_of(parameter).was_reached = True

        output.register_hook(check)
        return use.witnessed(output)
