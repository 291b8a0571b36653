"""Gemma 4's mixture, which takes the residual stream without a norm before it."""

from functools import partial
from typing import Any

from torch import Tensor

from launcher.families.blocks.gemma4 import MIXTURE_NORMS, NormedExpertsBlock
from launcher.model.experts.dispatcher import Dispatcher
from launcher.model.experts.mixture import Mixture
from launcher.model.experts.router import Router
from launcher.model.layers.norms import Norm
from launcher.model.linear.parallel import replicated_parameter
from launcher.model.linear.weight_gradient import accumulating
from launcher.model.spec import mixture_spec
from launcher.model.transformer_config import kernels_of


def normed_mixture_spec(config: Any, block: NormedExpertsBlock) -> Any:
    router = partial(NormingRouter, epsilon=block.norm.epsilon)
    return mixture_spec(config, block, NormedMixture, router)


class NormingRouter(Router):
    """It norms its input, and multiplies each expert's weight by a learned gain."""

    def __init__(self, *arguments: Any, epsilon: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.epsilon = epsilon
        self.input_gain = replicated_parameter(self.config, self.config.hidden_size)
        self.expert_gains = replicated_parameter(self.config, self.num_experts)

    def gating(self, hidden: Tensor) -> Tensor:
        normed = kernels_of(hidden).rms_norm(hidden, accumulating(self.input_gain), self.epsilon)
        return super().gating(normed * hidden.shape[-1] ** -0.5)

    def routing(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        weights, is_chosen = super().routing(*arguments, **options)
        return weights * accumulating(self.expert_gains), is_chosen


class NormedMixture(Mixture):
    """Runs the shared expert itself, because Megatron would add the two outputs before any norm."""

    def __init__(self, config: Any, block: NormedExpertsBlock, **options: Any) -> None:
        super().__init__(config, block, **options)
        self.use_shared_expert = False
        if isinstance(self.token_dispatcher, Dispatcher):
            self.token_dispatcher.chooses_top_k = True
        for name in MIXTURE_NORMS:
            self.add_module(name, Norm(config, block.norm.width, block=block.norm))

    def preprocess(self, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        """Megatron calls it after routing, with what the experts are to get."""
        return super().preprocess(self.input_norm(hidden), *arguments, **options)

    def forward(self, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
        shared = self.shared_experts(self.shared_input_norm(hidden))
        routed, bias = super().forward(hidden, *arguments, **options)
        return self.shared_output_norm(shared) + self.output_norm(routed), bias
