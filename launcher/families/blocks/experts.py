"""A mixture of experts: a router, and MLPs of which each token meets a few."""

from collections.abc import Iterator
from dataclasses import dataclass

from launcher.families.blocks.base import FP32, Block, Copies, Keeping
from launcher.families.blocks.mlp import MlpBlock
from launcher.families.tensors import Normal, Role, TensorSpec


@dataclass(frozen=True)
class ExpertsBlock(Block):
    """A router, and `num_experts` copies of one MLP."""

    builder = "launcher.model.spec:mixture_spec"

    expert: MlpBlock
    num_experts: int
    top_k: int

    def tensors(self) -> Iterator[TensorSpec]:
        shape = (self.num_experts, self.expert.hidden_size)
        yield TensorSpec("router.weight", shape, Role.ROUTER, Normal(self.expert.std))

    def experts(self) -> Copies:
        return Copies("experts", tuple(self.expert.tensors()), self.num_experts, self.top_k)

    def split_sizes(self) -> dict[str, int]:
        return {"model.moe.ffn_hidden_size": self.expert.inner_size}

    def kept_bytes(self, keeping: Keeping) -> dict[str, float]:
        hidden, inner = self.expert.hidden_size, self.expert.inner_size / keeping.parallel.tensor
        # An expert is Megatron's own MLP, and each tensor rank sees all tokens.
        routed = self.expert.kept_inside(keeping, has_fused_swiglu=False)
        routed += keeping.linear_input("linear_fc1", hidden)
        routed += (inner + hidden) * keeping.value_bytes
        if keeping.parallel.expert > 1:  # sorted once more after the exchange
            routed += hidden * keeping.value_bytes
        # The router works in fp32.
        return {"mlp": self.top_k * routed + keeping.stream_width(hidden) * FP32}
