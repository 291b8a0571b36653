"""Carries what a layer hands on to later ones, such as its keys, beside the residual stream.

Megatron passes one tensor from layer to layer, so the handovers are further columns of it. They
then cross pipeline stages and are recomputed like the stream, and so do their gradients.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from launcher.families.blocks.base import Handover
from launcher.schema import Config


def joined(
    stream: Tensor, handovers: Sequence[Handover], values: Mapping[Handover, Tensor]
) -> Tensor:
    """Under sequence parallelism, one that has all positions is folded into the stream's fewer."""
    parts = [values[each].reshape(*stream.shape[:2], -1).to(stream.dtype) for each in handovers]
    return torch.cat([stream, *parts], dim=2) if parts else stream


class Carrier(nn.Module):
    """Around one layer. Its blocks find and leave their handovers in the layout's `handed`."""

    def __init__(self, layer: nn.Module, number: int, run: Config) -> None:
        super().__init__()
        self.incoming, self.outgoing = run.description.handovers[number : number + 2]
        self.widths = [run.model.hidden_size]
        self.widths += [each.local_width(run.parallel) for each in self.incoming]
        layer.register_forward_pre_hook(self._unpack, with_kwargs=True)
        layer.register_forward_hook(self._pack, with_kwargs=True)

    def _unpack(self, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        # Megatron's releases differ in whether they pass it by name.
        options = dict(options)
        hidden, *others = arguments or (options.pop("hidden_states"),)
        stream, *parts = hidden.split(self.widths, dim=2)
        handed = dict(zip(self.incoming, parts, strict=True))
        layout = replace(options["packed_seq_params"], handed=handed, wanted=self.outgoing)
        # A copy, so that backward does not keep the other columns alive.
        return (stream.contiguous(), *others), options | {"packed_seq_params": layout}

    def _pack(self, layer: nn.Module, arguments: Any, options: dict[str, Any], outputs: Any) -> Any:
        stream, *others = outputs
        return joined(stream, self.outgoing, options["packed_seq_params"].handed), *others


class StageCrossing:
    """Megatron's stages send tensors as wide as the stream, so wider ones go as further rows."""

    def __init__(self, run: Config) -> None:
        self.hidden_size = run.model.hidden_size
        # Before each layer, and after the last.
        self.widths = [
            self.hidden_size + sum(each.local_width(run.parallel) for each in handovers)
            for handovers in run.description.handovers
        ]
        self.rows_for_one = math.ceil(max(self.widths[1:]) / self.hidden_size)

    def to_send(self, hidden: Tensor) -> Tensor:
        if self.rows_for_one == 1:
            return hidden
        padded = functional.pad(hidden, (0, self.rows_for_one * self.hidden_size - hidden.shape[2]))
        return torch.cat(padded.split(self.hidden_size, dim=2), dim=1)

    def as_received(self, hidden: Tensor | None, next_layer: int) -> Tensor | None:
        if hidden is None or self.rows_for_one == 1:
            return hidden
        padded = torch.cat(hidden.chunk(self.rows_for_one, dim=1), dim=2)
        return padded[..., : self.widths[next_layer]].contiguous()
