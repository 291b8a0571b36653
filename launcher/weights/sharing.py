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

BLOCK_ELEMENTS = 1 << 22


def make_once_and_share(
    entries: Sequence[Entry], read: Callable[[Entry], Tensor]
) -> Iterator[tuple[Entry, Tensor]]:
    """Each entry's local tensor, in fp32 on the host. All ranks call it together."""
    failures: list[UserError] = []

    def make(entry: Entry) -> Tensor:
        try:
            return read(entry).float().contiguous()
        except UserError as error:
            # The other ranks are waiting for this tensor, so the error must wait for the last.
            failures.append(error)
            return torch.zeros(entry.full_shape)

    dense = [entry for entry in entries if not entry.is_expert]
    experts = [entry for entry in entries if entry.is_expert]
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
        made = [make(entry) for entry in turns[own_turn : own_turn + 1]]
        for turn, entry in enumerate(turns):
            data_rank, tensor_rank = divmod(turn, tensor_group.size())
            local, device = torch.zeros(entry.parameter.shape), entry.parameter.device
            if data_rank == data_group.rank():
                whole = made[0] if turn == own_turn else torch.empty(entry.full_shape)
                broadcast_from_host(whole, tensor_rank, tensor_group, device)
                for piece in entry.pieces(local):
                    piece.values.copy_(whole[piece.box])
                del whole
            broadcast_from_host(local, data_rank, data_group, device)
            yield entry, local


def broadcast_from_host(on_host: Tensor, sender: int, group: Any, device: torch.device) -> None:
    """It passes through the device in blocks, as a whole tensor in fp32 might not fit there."""
    for block in on_host.view(-1).split(BLOCK_ELEMENTS) if group.size() > 1 else ():
        sends = group.rank() == sender
        on_device = block.to(device) if sends else torch.empty_like(block, device=device)
        dist.broadcast(on_device, dist.get_global_rank(group, sender), group)
        if not sends:
            block.copy_(on_device)
