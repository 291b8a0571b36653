"""Replacements for Megatron functions that fail on any device."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.pipeline_parallel import p2p_communication
from torch import Tensor


def plain_router_gating(original: Any) -> Callable[..., Tensor]:
    def gating(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), bias)

    return gating


def exchange_shapes_in_order(original: Any) -> Callable[..., tuple[list[int], list[int]]]:
    def exchange(
        self: Any,
        tensor_send_next: Tensor | None,
        tensor_send_prev: Tensor | None,
        recv_prev: bool,
        recv_next: bool,
    ) -> tuple[list[int], list[int]]:
        device = vars(p2p_communication)["torch"].cuda.current_device()

        def shape_of(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else torch.tensor(tensor.shape, device=device)

        from_previous, from_next = torch.zeros(2, 3, dtype=torch.int64, device=device)
        requests = p2p_communication._p2p_ops(
            tensor_send_prev=shape_of(tensor_send_prev),
            tensor_recv_prev=from_previous if recv_prev else None,
            tensor_send_next=shape_of(tensor_send_next),
            tensor_recv_next=from_next if recv_next else None,
            group=self.pp_group,
            prev_pipeline_rank=self.prev_rank,
            next_pipeline_rank=self.next_rank,
        )
        for request in requests.values():
            request.wait()
        return from_previous.tolist(), from_next.tolist()

    return exchange
