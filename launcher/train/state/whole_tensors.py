"""Puts one tensor of the model together from the ranks' shares."""

from collections.abc import Iterator

import torch
from torch import Tensor

from launcher.engine.parameters import Box
from launcher.engine.replicas import data_group_of
from launcher.model.linear import nf4
from launcher.optim.update import Updater
from launcher.train.callbacks.base import TensorKind
from launcher.train.state.local_model import LocalModel


def whole_tensor(state: LocalModel, updater: Updater, kind: TensorKind, name: str) -> Tensor:
    """All ranks call it, and get it in fp32. A gradient is scaled as in the buffers."""
    whole = torch.zeros(state.full_shapes[name], device=state.rank.device)
    for piece in _own_pieces(state, updater, kind, name):
        whole[piece.box] = piece.values.to(whole.device)
    state.rank.sum_over_ranks(whole)
    return whole


def _own_pieces(state: LocalModel, updater: Updater, kind: TensorKind, name: str) -> Iterator[Box]:
    """Each element is in the pieces of exactly one rank."""
    if name not in state.trained:
        for entry in state.table:
            if entry.name == name and not entry.is_replica and data_group_of(entry).rank() == 0:
                yield from entry.pieces(nf4.values_of(entry.parameter, entry.parameter).data)
    for shard in state.shards:
        if shard.name == name and shard.counted:
            if kind == "ema":
                yield from shard.boxes(updater.state[name]["ema_params"])
            else:
                yield from shard.boxes(shard.grad if kind == "gradient" else shard.weight)
