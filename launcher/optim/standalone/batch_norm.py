"""Batch norm whose running statistics see the whole global batch, once per optimizer step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from launcher.errors import ConfigError
from launcher.optim.kernels.base import sum_type


def pool_batch_norm(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    momentum: float = 0.99,
    process_group: dist.ProcessGroup | None = None,
) -> "BatchNormPool":
    """Pool over micro-batches and replicas: `running = momentum*running + (1-momentum)*stat`.

    Each micro-batch is still normalised by its own statistics. `.remove()` undoes it.
    """
    if not 0 <= momentum <= 1:
        raise ConfigError([f"momentum: {momentum} is outside [0, 1]."])
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
    ]
    hooks = [(layer, hook) for layer in layers for hook in layer._forward_pre_hooks.values()]
    if any(layer in getattr(hook, "pooled_layers", ()) for layer, hook in hooks):
        raise ConfigError(["This model's batch norm is pooled already."])
    return BatchNormPool(layers, optimizer, momentum, process_group)


class BatchNormPool:
    def __init__(
        self,
        layers: list[Any],
        optimizer: torch.optim.Optimizer,
        momentum: float,
        process_group: dist.ProcessGroup | None,
    ) -> None:
        self._layers = layers
        self._momentum = momentum
        self._process_group = process_group
        # For each layer [3, channels]: the count, the sum and the sum of squares.
        self._sums: dict[nn.Module, Tensor] = {}
        self._handles = [optimizer.register_step_post_hook(self._after_step)]

        # Closures, so that a deep copy of the model is left alone and copies no optimizer.
        def before(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if layer.training and layer in layers:
                self._observe(layer, arguments[0] if arguments else keywords["input"])
                layer.track_running_stats = False

        def after(layer: Any, *_: Any) -> None:
            if layer in layers:
                layer.track_running_stats = True

        vars(before)["pooled_layers"] = layers
        for layer in layers:
            self._handles.append(layer.register_forward_pre_hook(before, with_kwargs=True))
            self._handles.append(layer.register_forward_hook(after, always_call=True))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @torch.no_grad()
    def _observe(self, layer: Any, batch: Tensor) -> None:
        if not batch.numel():
            return
        batch = batch.to(torch.promote_types(batch.dtype, torch.float32))
        moments = torch.var_mean(batch, dim=[0, *range(2, batch.ndim)], correction=0)
        variance, mean = (moment.to(sum_type(batch.device)) for moment in moments)
        count = batch.numel() // batch.shape[1]
        sums = count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        self._sums[layer] = self._sums.get(layer, 0) + sums

    @torch.no_grad()
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._layers:
            return
        seen, self._sums = self._sums, {}
        device = self._layers[0].running_mean.device
        widths = [layer.num_features for layer in self._layers]
        table = torch.zeros(3, sum(widths), dtype=sum_type(device), device=device)
        for layer, sums in zip(self._layers, table.split(widths, 1), strict=True):
            if layer in seen:
                sums.copy_(seen[layer])
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(table, group=self._process_group)
        if getattr(optimizer, "skipped", False):
            return
        for layer, sums in zip(self._layers, table.split(widths, 1), strict=True):
            count, total, squares = sums.to(layer.running_mean.device)
            mean = total / count
            variance = ((squares - total * mean) / (count - 1)).clamp_min(0)
            # Not finite for a layer that no replica ran, or after an overflow.
            usable = (mean + variance).isfinite().all()
            for running, statistic in ((layer.running_mean, mean), (layer.running_var, variance)):
                moved = running.to(statistic.dtype).lerp(statistic, 1 - self._momentum)
                running.copy_(torch.where(usable, moved, running))
            layer.num_batches_tracked += usable
