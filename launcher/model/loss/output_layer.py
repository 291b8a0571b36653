"""The output layer and cross-entropy in one, over labelled positions only.

Logits exist for one chunk of positions at a time, and only for this tensor rank's vocabulary.
"""

from typing import Any, Protocol, Self

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor, nn

from launcher.devices.kernels.first_order import first_order
from launcher.model.linear.weight_gradient import WeightUse, main_grad_of
from launcher.model.transformer_config import kernels_of

# Logits in a chunk. Fewer would make the matmuls inefficient.
CHUNK_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28, "npu": 1 << 28}


def rows_in_chunk(weight: Tensor) -> int:
    return max(1, CHUNK_ELEMENTS[weight.device.type] // len(weight))


class Targets(Protocol):
    """What an objective with another loss than cross-entropy gives in place of the labels."""

    def __getitem__(self, rows: slice) -> Self:
        """Those of a chunk's positions."""

    def losses_(self, logits: Tensor, weights: Tensor | None) -> Tensor:
        """Given `weights`, this rank's `logits` become the gradient of the weighted losses."""


Labels = Tensor | Targets


class OutputLayer(nn.Module):
    """The output layer, which gives each labelled position's loss in place of its logits."""

    def __init__(
        self,
        weight: nn.Parameter | None,
        vocab_size: int,
        group: Any,
        soft_cap: float | None = None,
    ) -> None:
        """`weight` is None when it is this stage's embedding. `vocab_size` excludes padding."""
        super().__init__()
        self.weight, self.vocab_size, self.group = weight, vocab_size, group
        self.soft_cap = soft_cap
        self._logits_buffer = torch.empty(0)

    def forward(self) -> None:
        """Megatron's hook on this call waits for the weight, under overlap_param_gather."""

    def token_losses(
        self, hidden: Tensor, weight: Tensor, labels: Labels, gradient_scale: Tensor | None
    ) -> Tensor:
        """The loss of each position.

        `gradient_scale` promises that this is the objective's derivative by every loss. Gradients
        are then taken at once, which saves computing the logits again in backward.
        """
        if not torch.is_grad_enabled():
            return self.sweep(hidden, weight, labels)[0]
        return WeightUse(weight).apply(_Losses, hidden, labels, gradient_scale, self)

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """All of them at once, for a user's objective."""
        logits = nn.functional.linear(hidden, weight)
        logits = tensor_parallel.gather_from_tensor_model_parallel_region(logits, group=self.group)
        logits = logits[..., : self.vocab_size].float()
        return logits if self.soft_cap is None else self.soft_cap * (logits / self.soft_cap).tanh()

    def sweep(
        self,
        hidden: Tensor,
        weight: Any,
        labels: Labels,
        weights: Tensor | None = None,
        total: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Losses and, given each one's weight, the gradient of `hidden`.

        That of `weight` is then added to `total`, if there is one.
        """
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden[:0] if weights is None else hidden)
        for rows in self.chunks(len(hidden), weight):
            logits = self._buffer_for(rows.stop - rows.start, weight)
            chunk_weights = None if weights is None else weights[rows]
            losses[rows] = self.losses_(logits, hidden[rows], weight, labels[rows], chunk_weights)
            if weights is not None:
                hidden_gradient[rows] = self.backward(logits, hidden[rows], weight, total)
        return losses, hidden_gradient

    def chunks(self, positions: int, weight: Tensor) -> list[slice]:
        count = -(-positions // rows_in_chunk(weight))
        return [
            slice(at * positions // count, (at + 1) * positions // count) for at in range(count)
        ]

    def losses_(
        self, logits: Tensor, hidden: Tensor, weight: Any, labels: Labels, weights: Tensor | None
    ) -> Tensor:
        """One chunk's. Given `weights`, the buffer `logits` is left with the logits' gradient."""
        kernels, first_id = kernels_of(weight), self.group.rank() * len(weight)
        real_rows = max(0, min(len(weight), self.vocab_size - first_id))
        kernels.matmul(hidden, weight.t(), out=logits)
        cap_slopes = self._cap_(logits, needs_slopes=weights is not None)
        logits[:, real_rows:] = -torch.inf
        if isinstance(labels, Tensor):
            losses = self.cross_entropy_(logits, labels, weights)
        else:
            losses = labels.losses_(logits, weights)
        if cap_slopes is not None:
            logits.mul_(cap_slopes)
        return losses

    def cross_entropy_(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        if self.group.size() == 1:
            return kernels_of(logits).softmax_loss_(logits, labels, weights)
        return self._split_loss_(logits, labels - self.group.rank() * logits.shape[1], weights)

    def backward(
        self, logits_gradient: Tensor, hidden: Tensor, weight: Any, total: Tensor | None
    ) -> Tensor:
        """Adds one chunk's gradient of the weight to `total`, and gives that of `hidden`."""
        kernels = kernels_of(weight)
        if total is not None:
            kernels.add_matmul(total, logits_gradient.t(), hidden)
        return kernels.matmul(logits_gradient, weight)

    def _cap_(self, logits: Tensor, needs_slopes: bool) -> Tensor | None:
        """Applies any soft cap, and gives its derivative."""
        if self.soft_cap is None:
            return None
        bounded = logits.div_(self.soft_cap).tanh_()
        slopes = bounded.new_ones(()).addcmul(bounded, bounded, value=-1) if needs_slopes else None
        bounded.mul_(self.soft_cap)
        return slopes

    def _buffer_for(self, rows: int, weight: Tensor) -> Tensor:
        """On CPU the memory is kept, because blocks this large would break up the heap."""
        if not weight.is_cpu:
            return weight.new_empty(rows, len(weight))
        if len(self._logits_buffer) < rows:
            most = max(rows, min(2 * rows, CHUNK_ELEMENTS["cpu"] // len(weight)))
            self._logits_buffer = weight.new_empty(most, len(weight))
        return self._logits_buffer[:rows]

    def _split_loss_(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """The kernels' softmax_loss_, for a vocabulary that is split over ranks.

        Each rank sums against its own largest logit, so that one collective is enough.
        """
        kernels, is_mine = kernels_of(logits), (labels >= 0) & (labels < logits.shape[1])
        columns = (labels * is_mine)[:, None]
        label_logits = logits.gather(1, columns).t().float().where(is_mine, 0.0)
        own = torch.cat([kernels.softmax_statistics(logits), label_logits])
        gathered = own.new_empty(self.group.size() * len(own), len(labels))
        dist.all_gather_into_tensor(gathered, own, self.group)
        largest_by_rank, sums_by_rank, label_logits = gathered.view(-1, *own.shape).unbind(1)
        largest = largest_by_rank.amax(dim=0)
        sums = (sums_by_rank * (largest_by_rank - largest).exp()).sum(dim=0)
        losses = sums.log() - (label_logits.sum(dim=0) - largest)
        if weights is not None:
            kernels.softmax_gradient_(logits, largest, weights / sums)
            # From the loss, because 16 bits cannot hold a probability that is close to 1.
            of_labels = (weights * torch.expm1(-losses)).to(logits.dtype)[:, None]
            logits.scatter_(1, columns, of_labels.where(is_mine[:, None], logits[:, :1]))
        return losses


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        edge: Tensor,
        use: WeightUse,
        hidden: Tensor,
        labels: Labels,
        gradient_scale: Tensor | None,
        layer: OutputLayer,
    ) -> Tensor:
        context.layer, context.use, context.labels = layer, use, labels
        context.has_gradients = gradient_scale is not None
        if gradient_scale is None:
            context.save_for_backward(hidden)
            return layer.sweep(hidden, use.weight, labels)[0]
        weights, total = gradient_scale.expand(len(hidden)), main_grad_of(use.weight)
        losses, hidden_gradient = layer.sweep(hidden, use.weight, labels, weights, total)
        context.save_for_backward(hidden_gradient)
        return losses

    @staticmethod
    @first_order
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (saved,), use = context.saved_tensors, context.use
        if not context.has_gradients:
            total = use.destination()
            _, saved = context.layer.sweep(saved, use.weight, context.labels, upstream, total)
        return use.finish(), None, saved, None, None, None
