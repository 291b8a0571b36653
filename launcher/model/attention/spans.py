"""Which keys each run of queries sees, where that is more than the run's own positions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.devices.kernels.portable import Segments


class KeySpans(NamedTuple):
    """`key[key_places]` lays each segment's keys end to end. Its queries are the last of them."""

    segments: Segments
    key_places: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], seen: Sequence[Tensor], device: torch.device) -> "KeySpans":
        segments = Segments(tuple(lengths), device, tuple(map(len, seen)))
        return cls(segments, torch.cat(list(seen)).to(device, non_blocking=True))


def of_pairs(lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> KeySpans:
    """Every second sample goes on from the first `shared` positions of the one before it."""
    seen = list(torch.arange(sum(lengths)).split(list(lengths)))
    for pair, count in enumerate(shared):
        seen[2 * pair + 1] = torch.cat([seen[2 * pair][:count], seen[2 * pair + 1]])
    return KeySpans.of(lengths, seen, device)


def of_context_rank(
    lengths: Sequence[int], natural_order: Tensor, rank: int, ranks: int
) -> KeySpans:
    """Among the keys of all ranks. Of each sequence's 2N chunks, rank R has R and 2N-1-R."""
    chunks, counts, seen = 2 * ranks, [], []
    for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        for chunk in (rank, chunks - 1 - rank):
            counts.append(length // chunks)
            seen.append(start + torch.arange((chunk + 1) * counts[-1]))
    spans = KeySpans.of(counts, seen, natural_order.device)
    return spans._replace(key_places=natural_order[spans.key_places])
