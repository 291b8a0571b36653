"""Attention's dropout mask as a function of a seed, so that any block of it can be made alone.

Score number i, counted over [head of any row, query, key], draws seed * MULTIPLIER**i % MODULUS.
That is MKL's generator MCG31m1, and so the mask that torch's CPU attention draws whole.
"""

from functools import lru_cache
from itertools import accumulate, repeat

import torch
from torch import Tensor

MULTIPLIER, MODULUS = 1132489760, 2**31 - 1


def draw_seed(device: torch.device) -> Tensor:
    """One 32-bit draw from the device's generator. The host does not wait for it."""
    return torch.empty((), dtype=torch.int32, device=device).random_().long().clamp_(min=1)


@lru_cache(maxsize=64)
def _powers(step: int, count: int, device: torch.device) -> Tensor:
    factors = repeat(pow(MULTIPLIER, step, MODULUS), count - 1)
    powers = accumulate(factors, lambda power, factor: power * factor % MODULUS, initial=1)
    return torch.tensor(list(powers)).to(device, non_blocking=True)


class DropoutMask:
    def __init__(self, seed: Tensor, dropout: float, heads: int, queries: int, keys: int) -> None:
        self.of_head = _powers(queries * keys, heads, seed.device) * seed % MODULUS
        self.of_query = _powers(keys, queries, seed.device)
        self.of_key = _powers(1, keys, seed.device)
        self.threshold = int((1 - dropout) * MODULUS)

    def block(self, heads: slice, queries: slice, keys: slice) -> Tensor:
        """[head, query, key], true for the weights that stay."""
        first = self.of_head[heads, None] * self.of_query[queries] % MODULUS
        return (first[..., None] * self.of_key[keys]).remainder_(MODULUS) <= self.threshold
