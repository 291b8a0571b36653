"""The gated delta net. Megatron's own needs the FLA package, and on 0.16 refuses packed rows."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn
from torch.nn import functional

from launcher.devices.kernels.causal_conv import causal_conv_silu
from launcher.devices.kernels.portable import Segments
from launcher.families.blocks.delta_net import DeltaNetBlock
from launcher.model.attention import RowLayout
from launcher.model.attention.head_exchange import HeadExchange
from launcher.model.linear.parallel import ColumnLinear, RowLinear
from launcher.model.transformer_config import kernels_of, recomputes_core


def delta_net_spec(config: Any, block: DeltaNetBlock) -> Any:
    return ModuleSpec(DeltaNet, {"block": block})


class _Weight(nn.Module):
    """Calling it gives the weight, once Megatron's hook has waited for overlap_param_gather."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self) -> Tensor:
        return self.weight


class DeltaNet(nn.Module):
    """It takes attention's place in a layer. A rank has some heads, over whole rows.

    Context ranks trade their positions for a share of a tensor rank's heads, by all-to-all.
    """

    def __init__(
        self, config: Any, block: DeltaNetBlock, pg_collection: Any, **unused: Any
    ) -> None:
        super().__init__()
        self.block, self.group = block, pg_collection.tp
        self.recomputes_core = recomputes_core(config)
        tensors = {tensor.name: tensor for tensor in block.tensors()}

        def parameter(name: str) -> nn.Parameter:
            shape = tensors[name].local_shape(self.group.size())
            return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))

        def linear(kind: Any, name: str, **options: Any) -> Any:
            outputs, inputs = tensors[f"{name}.weight"].shape
            options |= {"bias": False, "skip_bias_add": True, "tp_group": self.group}
            return kind(inputs, outputs, config=config, init_method=config.init_method, **options)

        self.in_proj = linear(ColumnLinear, "in_proj")
        self.conv1d = _Weight(parameter("conv1d.weight"))
        self.dt_bias, self.A_log = parameter("dt_bias"), parameter("A_log")
        self.out_norm = _Weight(parameter("out_norm.weight"))
        self.out_proj = linear(RowLinear, "out_proj", input_is_parallel=True)

    def forward(self, hidden_states: Tensor, *, packed_seq_params: RowLayout, **unused: Any) -> Any:
        projected, _ = self.in_proj(hidden_states)
        core = partial(self._core, packed_seq_params)
        if self.recomputes_core and self.training:
            return self.out_proj(tensor_parallel.checkpoint(core, False, projected))
        return self.out_proj(core(projected))

    def _core(self, layout: RowLayout, projected: Tensor) -> Tensor:
        """All that lies between the two projections."""
        by_key_head = projected.unflatten(2, (-1, sum(self.block.projected.rows)))
        weights = self.conv1d(), self.dt_bias, self.A_log
        if (exchange := HeadExchange.of(layout)) is None:
            return self._mix(layout.segments, by_key_head, *weights).flatten(2)
        (by_key_head,) = exchange.whole_rows_of(by_key_head)
        output = self._mix(layout.segments, by_key_head, *map(exchange.own_heads, weights))
        return exchange.to_all_heads(output).flatten(2)

    def _mix(
        self,
        segments: Segments | None,
        by_key_head: Tensor,
        filters: Tensor,
        step_bias: Tensor,
        log_rates: Tensor,
    ) -> Tensor:
        rows, kernels = self.block.projected.rows, kernels_of(by_key_head)
        mixed, gate, beta, step = by_key_head.split([sum(rows[:3]), *rows[3:]], dim=3)
        mixed = causal_conv_silu(mixed, filters, segments)
        # The values need a copy. Views of the other two would keep them a second time.
        query, key, value = (part.contiguous() for part in mixed.split(rows[:3], dim=3))
        step = functional.softplus(step.flatten(2).float() + step_bias)
        output = kernels.gated_delta_rule(
            query,
            key,
            value.view(*step.shape, -1),
            -log_rates.float().exp() * step,
            beta.flatten(2).float().sigmoid(),
            None if segments is None else segments.bounds,
        )
        gain = self.out_norm()
        if self.group.size() > 1 and gain.requires_grad:
            # All heads share it, so its gradient is the sum over the ranks.
            gain = tensor_parallel.copy_to_tensor_model_parallel_region(gain, self.group)
        output = kernels.rms_norm(output, gain, self.block.norm_epsilon)
        return output.reshape(gate.shape) * functional.silu(gate)
