"""Each first weight is drawn or read by one of the ranks that need it, and sent to the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from launcher.engine.parameters import Entry
from launcher.errors import UserError

WeightSource = Callable[[str, Sequence[int]], Tensor]


def make_once_and_share(
    entries: Sequence[Entry], source: WeightSource
) -> Iterator[tuple[Entry, Tensor]]:
    """Each entry's local tensor, in fp32 on its device. All ranks call it together."""
    failures: list[UserError] = []

    def make(entry: Entry) -> Tensor:
        try:
            return source(entry.name, entry.full_shape)
        except UserError as error:
            # The other ranks are waiting for this tensor, so the error must wait for the last.
            failures.append(error)
            return torch.zeros(entry.full_shape)

    # Megatron marks the experts' parameters, which fewer ranks share, with allreduce=False.
    dense = [entry for entry in entries if getattr(entry.parameter, "allreduce", True)]
    experts = [entry for entry in entries if not getattr(entry.parameter, "allreduce", True)]
    tensor_group = parallel_state.get_tensor_model_parallel_group()
    data_group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    yield from _share(dense, make, tensor_group, data_group)
    tensor_group = parallel_state.get_expert_tensor_parallel_group()
    yield from _share(experts, make, tensor_group, parallel_state.get_expert_data_parallel_group())
    if failures:
        raise failures[0]


def _share(
    entries: Sequence[Entry], make: Callable[[Entry], Tensor], tensor_group: Any, data_group: Any
) -> Iterator[tuple[Entry, Tensor]]:
    """In rounds, in which every rank makes one tensor, and the tensors are of like size."""
    ranks = tensor_group.size() * data_group.size()
    own_turn = data_group.rank() * tensor_group.size() + tensor_group.rank()
    by_size = sorted(entries, key=lambda entry: -math.prod(entry.full_shape))
    for first in range(0, len(by_size), ranks):
        turns = by_size[first : first + ranks]
        made = make(turns[own_turn]) if own_turn < len(turns) else None
        for turn, entry in enumerate(turns):
            data_rank, tensor_rank = divmod(turn, tensor_group.size())
            local = torch.zeros_like(entry.parameter, dtype=torch.float32)
            if data_rank == data_group.rank():
                if made is not None and turn == own_turn:
                    whole = made.to(local.device, torch.float32).contiguous()
                else:
                    whole = local.new_empty(entry.full_shape)
                _broadcast(whole, tensor_rank, tensor_group)
                for piece in entry.pieces(local):
                    piece.values.copy_(whole[piece.box])
                del whole
            _broadcast(local, data_rank, data_group)
            yield entry, local


def _broadcast(tensor: Tensor, sender: int, group: Any) -> None:
    if group.size() > 1:
        dist.broadcast(tensor, dist.get_global_rank(group, sender), group)
