"""Whether the ranks add up a large tensor correctly, and how fast."""

import statistics
import time
from typing import Any

import torch

from launcher.engine.rank import Rank
from launcher.schema import Config

ROUNDS = 5


def all_reduce(config: Config, rank: Rank, size_bytes: int) -> dict[str, Any]:
    # Small whole numbers, whose sum is exact in any order. The prime shows a misplaced block.
    pattern = (torch.arange(size_bytes // 4, dtype=torch.int32) % 251).float().to(rank.device)
    expected = pattern * sum(range(1, rank.world_size + 1))
    synchronize = torch.get_device_module(rank.device).synchronize
    seconds, is_right = [], True
    for _ in range(ROUNDS):
        values = pattern * (rank.index + 1)
        rank.barrier()
        started = time.perf_counter()
        rank.sum_over_ranks(values)
        synchronize()
        seconds.append(time.perf_counter() - started)
        is_right &= torch.equal(values, expected)
    return {"is_right": is_right, "seconds": statistics.median(seconds)}
