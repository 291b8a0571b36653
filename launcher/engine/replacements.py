"""Replacements for single Megatron functions."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def plain_router_gating(original: Any) -> Callable[..., Tensor]:
    def gating(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), bias)

    return gating


def set_cpu_random_state(original: Any) -> Callable[..., None]:
    return lambda state, device=None, graph_safe=False: torch.set_rng_state(state)


def set_npu_random_state(original: Any) -> Callable[..., None]:
    npu = torch.get_device_module("npu")
    return lambda state, device=None, graph_safe=False: npu.set_rng_state(state)


def unless_compiling(make_viewless: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def viewless(inp: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return inp if torch.compiler.is_compiling() else make_viewless(inp, *arguments, **options)

    return viewless


def no_span(original: Any) -> Callable[..., Any]:
    return lambda *arguments, **attributes: nullcontext()
