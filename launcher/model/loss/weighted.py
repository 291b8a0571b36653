"""Token losses for an objective that learns each one's weight only from the losses themselves.

The output layer alone would compute the logits again in backward. Here forward leaves each loss's
own gradient, and backward only weighs it.
"""

from typing import Any

import torch
from torch import Tensor

from launcher.devices.kernels.first_order import first_order
from launcher.errors import UserError
from launcher.model.gpt import Gpt
from launcher.model.inputs.micro_batch import MicroBatch
from launcher.model.linear.weight_gradient import WeightUse
from launcher.model.loss.output_layer import OutputLayer, rows_in_chunk

# What forward leaves is multiplied by this, or small probabilities would underflow in fp16.
KEPT_SCALE = 2.0**10


class WeightedLosses:
    """Under a trained output layer, it holds all of a micro-batch's logits until backward."""

    def __init__(self, may_hold_logits: bool) -> None:
        self.may_hold_logits = may_hold_logits
        self._spare_buffers: list[Tensor] = []

    def __call__(self, chunk: Gpt, hidden: Tensor, batch: MicroBatch) -> Tensor:
        """The same as `chunk.token_losses`."""
        weight = chunk.output_weight
        is_plain = chunk.output_layer is None or not torch.is_grad_enabled()
        if is_plain or (weight.requires_grad and not self.may_hold_logits):
            return chunk.token_losses(hidden, batch)
        labelled = hidden.flatten(0, 1).index_select(0, batch.labelled)
        if weight.requires_grad:
            use = WeightUse(weight)
            return use.apply(_HoldingLogits, labelled, batch.labels, chunk.output_layer, self)
        return _UnderFrozenLayer.apply(labelled, weight, batch.labels, chunk.output_layer)

    def take_buffer(self, rows: int, weight: Tensor) -> Tensor:
        """On CPU they are whole chunks and are used again, or they would break up the heap."""
        if not weight.is_cpu:
            return weight.new_empty(rows, len(weight))
        if self._spare_buffers:
            return self._spare_buffers.pop()
        return weight.new_empty(rows_in_chunk(weight), len(weight))

    def give_back(self, buffer: Tensor) -> None:
        if buffer.is_cpu:
            self._spare_buffers.append(buffer)


def _kept_scales(hidden: Tensor) -> Tensor:
    return hidden.new_full((len(hidden),), KEPT_SCALE, dtype=torch.float32)


class _UnderFrozenLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: OutputLayer
    ) -> Tensor:
        losses, hidden_gradient = layer.sweep(hidden, weight, labels, _kept_scales(hidden))
        context.save_for_backward(hidden_gradient)
        return losses

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = context.saved_tensors
        return (gradient * (upstream[:, None] / KEPT_SCALE)).to(gradient.dtype), None, None, None


class _HoldingLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        edge: Tensor,
        use: WeightUse,
        hidden: Tensor,
        labels: Tensor,
        layer: OutputLayer,
        owner: WeightedLosses,
    ) -> Tensor:
        context.layer, context.use, context.owner, context.held = layer, use, owner, []
        context.save_for_backward(hidden)
        scales, weight = _kept_scales(hidden), use.weight
        losses = torch.empty_like(scales)
        for rows in layer.chunks(len(hidden), weight):
            buffer = owner.take_buffer(rows.stop - rows.start, weight)
            logits = buffer[: rows.stop - rows.start]
            losses[rows] = layer.losses_(logits, hidden[rows], weight, labels[rows], scales[rows])
            context.held.append((rows, buffer))
        return losses

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), use = context.saved_tensors, context.use
        if len(hidden) and not context.held:
            raise UserError(
                "The loss's logits are kept for one backward pass only, but backward was called "
                "again."
            )
        total = use.destination()
        gradient, factors = torch.empty_like(hidden), upstream[:, None] / KEPT_SCALE
        while context.held:
            rows, buffer = context.held.pop()
            of_logits = buffer[: rows.stop - rows.start]
            # The narrow side of each matmul is weighed, which saves a pass over the logits.
            weighed = (hidden[rows] * factors[rows]).to(hidden.dtype)
            unweighed = context.layer.backward(of_logits, weighed, use.weight, total)
            gradient[rows] = unweighed * factors[rows]
            context.owner.give_back(buffer)
        return use.finish(), None, gradient, None, None, None
