"""The router of a layer with experts."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.nn import functional

from launcher.families.blocks.experts import Routing
from launcher.model.inputs.micro_batch import Samples
from launcher.model.layers.random_streams import announce_draw
from launcher.model.linear.weight_gradient import accumulating

# Keeps a sum of sigmoids that has underflowed from dividing by zero.
TINY = 1e-20
ROUTER_DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


@dataclass
class RouterTally:
    """What one router adds up over a step's training passes, for `train.balancing` to read."""

    # The tokens that each expert was sent.
    load: Tensor
    # This rank's part of each micro-batch's balancing loss, and of each sample's, unweighted.
    balancing_loss: Tensor
    sequence_balancing_loss: Tensor
    # What the sum of the samples' losses is multiplied by. None: they are not computed.
    sample_weight: Tensor | None

    def clear(self) -> None:
        for total in self.load, self.balancing_loss, self.sequence_balancing_loss:
            total.zero_()


class Router(TopKRouter):
    """Megatron's router, with no noise in evaluation and a z-loss that no layout changes.

    It makes the choice itself where Megatron's cannot compute what transformers does.
    """

    # Whether the samples' loss stands in for Megatron's, which is over the micro-batch.
    balances_samples_alone = False

    def __init__(self, *arguments: Any, routing: Routing | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.choice = routing or Routing()
        self.tally: RouterTally | None = None
        # Those of the pass that is running. The layer sets them.
        self.samples: Samples | None = None
        # While the layer is being compiled, its losses are left here, and attached outside it.
        self.unattached: list[Tensor] = []
        if self.choice.balancing_bias:
            del self.expert_bias
            self.register_buffer("expert_bias", torch.zeros(self.num_experts))

    def routing(
        self, logits: Tensor, padding_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """[token, expert]: each expert's weight, and whether it is chosen."""
        padding = None if padding_mask is None else padding_mask.flatten()
        if self.choice.is_plain:
            weights, is_chosen = super().routing(logits, padding_mask=padding_mask, **options)
        else:
            logits = self.apply_z_loss(logits.flatten(0, 1), padding)
            weights, is_chosen = self._choose(logits)
        # A recomputed layer's first pass has no gradients, so every token counts once.
        if self.training and torch.is_grad_enabled() and self.tally is not None:
            is_real = torch.ones_like(is_chosen[:, :1]) if padding is None else ~padding[:, None]
            # Tokens that only fill an expert up to its capacity have no weight.
            is_sent = weights != 0 if self.config.moe_pad_expert_input_to_capacity else is_chosen
            self.tally.load.add_((is_sent & is_real).sum(dim=0))
            weights = self._with_losses(weights, logits.view_as(weights), is_real, self.tally)
        return weights, is_chosen

    def get_aux_loss_coeff(self, aux_loss_type: str) -> float:
        return 0.0 if self.balances_samples_alone else super().get_aux_loss_coeff(aux_loss_type)

    def _scores(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.sigmoid() if self.choice.score_function == "sigmoid" else logits.softmax(1)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        choice, scores = self.choice, self._scores(logits)
        # The bias changes which experts are chosen, but not their weights.
        ranking = scores.detach() + self.expert_bias if choice.balancing_bias else scores.detach()
        if choice.top_groups < choice.num_groups:
            groups = ranking.unflatten(1, (choice.num_groups, -1))
            group_scores = groups.topk(choice.group_score_experts).values.sum(dim=2)
            is_open = _best(group_scores, choice.top_groups)
            ranking = groups.masked_fill(~is_open[:, :, None], -torch.inf).flatten(1)
        is_chosen = _best(ranking, self.topk)
        weights = scores * is_chosen
        if not self.config.moe_router_pre_softmax:
            weights = weights / (weights.sum(dim=1, keepdim=True) + TINY)
        return (weights * choice.scale).to(logits.dtype), is_chosen

    def _with_losses(
        self, weights: Tensor, logits: Tensor, is_real: Tensor, tally: RouterTally
    ) -> Tensor:
        """The balancing losses that Megatron has not attached."""
        coefficient = 0 if self.choice.is_plain else self.get_aux_loss_coeff("aux_loss")
        if coefficient:
            as_one_sample = torch.zeros_like(is_real[:, 0], dtype=torch.long)
            loss = coefficient * self._imbalance(logits, is_real, as_one_sample, 1)
            weights = self.attach_and_log_load_balancing_loss(weights, coefficient, loss)
        if tally.sample_weight is not None and (samples := self.samples) is not None:
            loss = self._imbalance(
                logits, is_real, samples.numbers.flatten(), samples.spans.shape[0]
            )
            tally.sequence_balancing_loss.add_(loss.detach())
            weights = self._attach(weights, loss * tally.sample_weight)
        return weights

    def _imbalance(self, logits: Tensor, is_real: Tensor, sample_of: Tensor, count: int) -> Tensor:
        """This rank's part of the sum of the samples' losses. An even load gives 1 for each.

        A sample's loss sums, over the experts, their share of its choices times their mean share
        of its scores.
        """
        scores = self._scores(logits)
        shares = scores / (scores.sum(dim=1, keepdim=True) + TINY) * is_real
        choices = (_best(scores.detach(), self.topk) & is_real).to(scores.dtype)
        loads = scores.new_zeros(count, self.num_experts).index_add_(0, sample_of, choices)
        if self.tp_cp_group.size() > 1:
            dist.all_reduce(loads, group=self.tp_cp_group)
        tokens = (loads.sum(dim=1, keepdim=True) / self.topk).clamp(min=1)
        by_sample = loads * (self.num_experts / self.topk) / tokens.square()
        return (shares * by_sample[sample_of]).sum()

    def attach_and_log_load_balancing_loss(
        self, weights: Tensor, coefficient: float, loss: Tensor, *unused: Any, **options: Any
    ) -> Tensor:
        """Logs to our tally, in place of Megatron's global."""
        if self.tally is not None:
            self.tally.balancing_loss.add_(loss.detach() / coefficient)
        return self._attach(weights, loss)

    def _attach(self, values: Tensor, loss: Tensor) -> Tensor:
        """Megatron sets these losses' scale after forward, too late for a compiled graph."""
        if torch.compiler.is_compiling():
            self.unattached = [*self.unattached, loss]
            return values
        return MoEAuxLossAutoScaler.apply(values, loss)

    def gating(self, hidden: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().gating(hidden)
        # Megatron's moves the weight to its device first, which cannot be compiled.
        dtype = ROUTER_DTYPES.get(self.config.moe_router_dtype, hidden.dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        return functional.linear(hidden.to(dtype), accumulating(self.weight).to(dtype), bias)

    def apply_input_jitter(self, hidden: Tensor) -> Tensor:
        if self.training and self.config.moe_input_jitter_eps:
            announce_draw(hidden.device)
            return super().apply_input_jitter(hidden)
        return hidden

    def apply_z_loss(self, logits: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Megatron averages the ranks' means, though padding leaves them unequal token counts."""
        weight = self.config.moe_z_loss_coeff
        if not (weight and self.training and torch.is_grad_enabled()):
            return logits
        if padding_mask is None:
            return super().apply_z_loss(logits, padding_mask=padding_mask)
        is_real = ~padding_mask
        tokens = is_real.sum(dtype=torch.float32)
        if self.tp_cp_group.size() > 1:
            dist.all_reduce(tokens, group=self.tp_cp_group)
        own_sum = (torch.logsumexp(logits, dim=-1).square() * is_real).sum()
        return self._attach(logits, own_sum / tokens.clamp(min=1) * weight)


def _best(scores: Tensor, count: int) -> Tensor:
    """Whether each is among the `count` highest of its row."""
    chosen = scores.topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.int32).scatter_(1, chosen, 1).bool()
