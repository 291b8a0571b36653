"""Decides, for each kind of layer in a chunk, whether it runs compiled."""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from launcher.devices.choosing import Outcome
from launcher.devices.kernels import kernels_for, portable
from launcher.errors import first_few, first_line
from launcher.model.attention.core import CoreAttention
from launcher.model.attention.delta_net import DeltaNet
from launcher.model.attention.sparse import SparseAttention
from launcher.model.compiling import trial
from launcher.model.compiling.layer import CompiledLayer
from launcher.model.experts.mixture import Mixture
from launcher.model.layers.handovers import Carrier
from launcher.out_of_memory import exhausted_memory
from launcher.schema import Config

log = logging.getLogger(__name__)

# A wider layer keeps the device busy for longer than the host takes to launch its kernels.
WIDEST_CUDA_GRAPH = 2048
# In bytes. Inductor takes it for granted of a GPU's tensor, if the first that it has seen had it.
ALIGNMENT = 16


@dataclass
class Kind:
    """The layers of one description, which share their graphs."""

    layers: dict[int, CompiledLayer] = field(default_factory=dict)
    records_cuda_graphs: bool = False
    # Why they run uncompiled, and whether that is because of a failure.
    why_plain: str = ""
    has_failed: bool = False

    @property
    def first(self) -> CompiledLayer:
        return next(iter(self.layers.values()))

    @property
    def name(self) -> str:
        return f"layer{'s' * (len(self.layers) > 1)} {first_few(map(str, self.layers))}"


def _why_not_compiled(layer: Any, run: Config, device: torch.device) -> str:
    config, lora = layer.config, run.finetune.lora
    if device.type == "npu":
        return "torch_npu's kernels cannot be compiled"
    if config.recompute_granularity == "selective" and set(config.recompute_modules) - {
        "core_attn"
    }:
        return "megatron.recompute_modules names more than core_attn"
    # Each tensor rank would have to change to its own random stream inside the graph.
    if lora and lora.dropout and run.parallel.tensor > 1 and not run.parallel.sequence:
        return "finetune.lora.dropout on tensor ranks needs parallel.sequence=true to be compiled"
    capped_attention = kernels_for(device, config.params_dtype).capped_attention
    has_kernel_for_caps = device.type != "cpu" and capped_attention is not portable.capped_attention
    for module in layer.modules():
        if isinstance(module, DeltaNet):
            return "the delta net has kernels of its own"
        if isinstance(module, SparseAttention):
            return "sparse attention works through blocks of queries"
        if isinstance(module, Carrier):
            return "the layers pass on more than the residual stream"
        if isinstance(module, CoreAttention) and module.dropout:
            return "compiled attention has no dropout"
        if isinstance(module, CoreAttention) and module.soft_cap and has_kernel_for_caps:
            return "this device's kernel for soft caps is faster"
        if isinstance(module, Mixture) and not module.has_own_parts:
            return "Megatron's own dispatcher or experts cannot be compiled"
        if isinstance(module, Mixture) and config.moe_input_jitter_eps:
            return "megatron.moe_input_jitter_eps cannot be compiled"
    return ""


def _why_unaligned(kind: Kind, device: torch.device) -> str:
    """Megatron leaves no gaps between gradients, unless they are sharded."""
    gradients = [each.main_grad for own in kind.layers.values() for each in own.trained]
    starts = [each.storage_offset() * each.itemsize for each in gradients]
    if device.type == "cuda" and any(start % ALIGNMENT for start in starts):
        return "their gradients are not aligned, as some tensor's size is not a multiple of 4"
    return ""


def _reason(error: Exception) -> str:
    if isinstance(error, FailOnRecompileLimitHit):
        return "their shapes have reached the limit on the number of graphs"
    # The first line of torch's own error only says that its back end failed.
    return f"{first_line(getattr(error, 'inner_exception', error)):.200}"


def _may_record_cuda_graphs(config: Config, device: torch.device) -> bool:
    """They need fixed shapes, no wait for the host, and one backward after each forward."""
    parallel, model = config.parallel, config.model
    return (
        device.type == "cuda"
        and model.hidden_size <= WIDEST_CUDA_GRAPH
        and model.moe is None
        and parallel.data_parallel == parallel.world_size
        and config.train.recompute != "full"
        # FP8's weights are cast anew in each step. torch records a graph for every new address.
        and config.train.precision != "fp8"
        and not config.may_have_users_layers
    )


class CompiledLayers:
    """Takes over the `forward` of a chunk's layers."""

    def __init__(self, chunk: Any, config: Config, device: torch.device) -> None:
        self.chunk, self.config, self.device = chunk, config, device
        parallel = config.parallel
        self.has_collectives = parallel.tensor * parallel.context * parallel.expert > 1
        # Each pair of `training` and `is_grad_enabled` has a graph, and a trial, of its own.
        self._tried: set[tuple[bool, bool]] = set()
        self.is_paused = False
        kinds: dict[Any, Kind] = {}
        for number, layer in chunk.numbered_layers():
            kind = kinds.setdefault(config.description.all_layers[number], Kind())
            kind.layers[number] = CompiledLayer(layer, bool(config.finetune.variable_seq_lengths))
            layer.forward = partial(self._forward, kind, kind.layers[number])
        self.kinds = list(kinds.values())
        for kind in self.kinds:
            kind.records_cuda_graphs = _may_record_cuda_graphs(config, device)
            why = _why_not_compiled(kind.first.layer, config, device)
            if why := why or _why_unaligned(kind, device):
                self._leave_plain(kind, why, has_failed=False)

    def outcomes(self) -> list[Outcome]:
        """A kind is active once it has passed its trial, for as long as it runs compiled."""
        return [
            Outcome(
                f"compiled {kind.name}",
                active=not kind.why_plain and all(each.calls for each in kind.layers.values()),
                why=kind.why_plain,
                broken=kind.has_failed,
            )
            for kind in self.kinds
        ]

    def begin_pass(self, shape: tuple[int, int], options: dict[str, Any]) -> None:
        """`shape` is a layer's positions and rows, and `options` its other arguments."""
        if self.is_paused:
            return
        is_training, has_gradients = self.chunk.training, torch.is_grad_enabled()
        modes = {(is_training, has_gradients)}
        if self.config.train.recompute == "full":
            modes.add((is_training, False))
        for mode in sorted(modes - self._tried):
            self._tried.add(mode)
            with torch.set_grad_enabled(mode[1]):
                for kind in self.kinds:
                    self._try(kind, shape, options)
        if any(kind.records_cuda_graphs for kind in self.kinds):
            torch.compiler.cudagraph_mark_step_begin()

    def _try(self, kind: Kind, shape: tuple[int, int], options: dict[str, Any]) -> None:
        if kind.why_plain:
            return
        if self._records(kind, options) and (why := self._fault_in_trial(kind, shape, options)):
            kind.records_cuda_graphs = False
            self._say("Running %s without CUDA graphs: %s", kind.name, why)
        if not self._records(kind, options) and (why := self._fault_in_trial(kind, shape, options)):
            self._leave_plain(kind, why)

    def _fault_in_trial(self, kind: Kind, shape: tuple[int, int], options: dict[str, Any]) -> str:
        """Nothing, if every rank of this stage found none. They must all run the same code."""
        has_experts, fault = isinstance(getattr(kind.first.layer, "mlp", None), Mixture), ""
        tolerance = trial.tolerance(self.config.train.precision, self.chunk.config, has_experts)
        try:
            trial.run(kind.first, shape, options, self._records(kind, options), tolerance)
        except Exception as error:  # Compilers fail in every way.
            if exhausted_memory(error):
                raise
            log.debug("The trial of %s failed.", kind.name, exc_info=True)
            fault = _reason(error)
        faults = torch.tensor([float(bool(fault))]).to(self.device)
        if (stage := self.chunk.pg_collection.tp_dp_cp).size() > 1:
            dist.all_reduce(faults, group=stage)
        return fault or ("the trial failed on another rank" if faults.item() else "")

    def _records(self, kind: Kind, options: dict[str, Any]) -> bool:
        is_fixed = options["packed_seq_params"].segments is None
        return kind.records_cuda_graphs and is_fixed and torch.is_grad_enabled()

    def _forward(
        self, kind: Kind, own: CompiledLayer, hidden_states: Tensor, **options: Any
    ) -> Any:
        if not (kind.why_plain or self.is_paused):
            try:
                return own.in_a_pass(hidden_states, options, self._records(kind, options)), None
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                # Alone, this rank could order its collectives otherwise than its peers do.
                if self.has_collectives:
                    raise
                self._leave_plain(kind, _reason(error), is_alone=True)
        return own.plain(hidden_states, options)

    def _leave_plain(
        self, kind: Kind, why: str, has_failed: bool = True, is_alone: bool = False
    ) -> None:
        kind.why_plain, kind.has_failed, kind.records_cuda_graphs = why, has_failed, False
        for own in kind.layers.values():
            own.recompute_cores(True)
        (log.warning if is_alone else self._say)("Running %s uncompiled: %s", kind.name, why)

    def _say(self, *message: Any) -> None:
        if self.chunk.pg_collection.tp_dp_cp.rank() == 0:
            log.warning(*message)
