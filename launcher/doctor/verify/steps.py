"""The run's first step as the loop takes it, in any layout and precision."""

from contextlib import closing
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from launcher.doctor.verify.recording import LayerTraces
from launcher.engine.rank import Rank
from launcher.families.tensors import is_adapter
from launcher.launch.preflight import prepare_inputs
from launcher.schema import Config
from launcher.train.session import open_rank_data
from launcher.train.start.reference import Reference
from launcher.train.state.local_model import LocalModel
from launcher.train.step.passes import Passes
from launcher.weights.seeded import derived_seed

# So that small gradients do not underflow in fp16.
LOSS_SCALE = 128.0
ADAPTER_STD = 0.01


def prepare(config: Config) -> None:
    prepare_inputs(config)


def _move_adapters(state: LocalModel) -> None:
    """A new adapter's second factor is zero, which would hide all that its first one does."""
    for slot in state.shards:
        if slot.entry is not None and is_adapter(slot.name):
            generator = torch.Generator().manual_seed(derived_seed(0, slot.name))
            whole = ADAPTER_STD * torch.randn(slot.entry.full_shape, generator=generator)
            for piece in slot.entry.pieces(slot.weight, slot.start):
                piece.values.copy_(whole[piece.box])
            if slot.model_weight is not None:
                slot.model_weight.copy_(slot.weight)
    state.replicas.gather_weights()


def first_step(config: Config, rank: Rank, file: str, is_reference: bool) -> dict[str, Any]:
    """The reference, on one rank, writes its gradients to `file`. Others compare theirs."""
    with closing(open_rank_data(config, rank)) as data:
        reference = Reference(config, rank, data, None)
        passes, traces = Passes(state := LocalModel(config, rank)), LayerTraces()
        reference.hand_to(passes)
        _move_adapters(state)
        for chunk in state.chunks:
            traces.watch(chunk)
        totals = passes.train(next(data.train_steps(0)), 1, LOSS_SCALE)
    factor = totals.divisor / (totals.count or 1) / LOSS_SCALE
    found = {"loss": totals.loss, "layers": traces.by_layer, "gradients": {}}
    if is_reference:
        whole = {slot.name: torch.zeros(state.full_shapes[slot.name]) for slot in state.shards}
        for name, piece in _gradient_pieces(state):
            whole[name][piece.box] = piece.values.cpu() * factor
        save_file(whole, file)
        return found
    # Every replica is compared, since it is the replicas that a missing sum sets apart.
    squares: dict[str, list[float]] = {}
    with safe_open(file, "pt") as expected:
        for name, piece in _gradient_pieces(state):
            theirs, sums = expected.get_slice(name)[piece.box], squares.setdefault(name, [0, 0])
            sums[0] += float((piece.values.cpu() * factor - theirs).square().sum())
            sums[1] += float(theirs.square().sum())
    compiled = [each.compiled_layers for each in state.chunks if each.compiled_layers]
    outcomes = [outcome for each in compiled for outcome in each.outcomes()]
    return found | {"gradients": squares, "compiled": outcomes}


def _gradient_pieces(state: LocalModel) -> list[tuple[str, Any]]:
    return [
        (slot.name, piece)
        for slot in state.shards
        if slot.entry is not None
        for piece in slot.entry.pieces(slot.grad, slot.start)
    ]
