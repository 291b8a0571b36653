"""The word embedding, with its rows split over the tensor ranks."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from launcher.devices.kernels.first_order import first_order
from launcher.model.linear.weight_gradient import WeightUse


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, edge: Tensor, use: WeightUse, ids: Tensor) -> Tensor:
        context.use, context.ids = use, ids
        return torch.embedding(use.weight, ids)

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if (total := context.use.destination()) is not None:
            rows = upstream.flatten(0, -2).float().contiguous()
            total.index_add_(0, context.ids.flatten(), rows)
        return context.use.finish(), None, None


def rows_on_cpu(weight: Tensor, ids: Tensor) -> Tensor:
    """Backward touches only the rows that were used.

    On other devices index_add_ adds in no fixed order, which would break exact resuming.
    """
    return WeightUse(weight).apply(_Lookup, ids)


class WordEmbedding(nn.Module):
    """Takes the place of Megatron's, which writes through a mask.

    Off CUDA that makes the host wait for the device, three times in each micro-batch.
    """

    def __init__(
        self, weight: Tensor, config: Any, scale: float, scatters_positions: bool = False
    ) -> None:
        super().__init__()
        self.weight, self.group = weight, parallel_state.get_tensor_model_parallel_group()
        # Rounded to the weights' type, as transformers does for Gemma.
        self.scale = torch.tensor(scale, dtype=config.params_dtype).item()
        self.scatters_positions = scatters_positions
        self.is_deterministic = config.deterministic_mode

    def forward(self, ids: Tensor) -> Tensor:
        rows = self._look_up(ids)
        return rows if self.scale == 1 else rows * self.scale

    def _look_up(self, ids: Tensor) -> Tensor:
        if self.group.size() == 1:
            return rows_on_cpu(self.weight, ids) if ids.is_cpu else self._rows(ids)
        own_ids = ids - self.group.rank() * len(self.weight)
        is_elsewhere = (own_ids < 0) | (own_ids >= len(self.weight))
        rows = self._rows(own_ids.masked_fill(is_elsewhere, 0))
        rows = rows.masked_fill_(is_elsewhere[..., None], 0)
        if self.scatters_positions:
            by_position = rows.transpose(0, 1).contiguous()
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                by_position, self.group
            )
        return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, self.group)

    def _rows(self, ids: Tensor) -> Tensor:
        return self.weight[ids] if self.is_deterministic else torch.embedding(self.weight, ids)
