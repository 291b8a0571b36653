"""Replacements for Megatron functions that fail on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def plain_router_gating(original: Any) -> Callable[..., Tensor]:
    def gating(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), bias)

    return gating
