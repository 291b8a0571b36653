"""Megatron's data-parallel buffers, and the range of them that this rank updates."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from torch import Tensor

from launcher.engine.gradient_hooks import refuse_lost_gradients, watch_gradient
from launcher.engine.parameters import Entry
from launcher.engine.stacks import point_parts_at, ranges_by_part
from launcher.options.parallel import ParallelOptions


def data_group_of(entry: Entry) -> Any:
    """The ranks that hold the same part of this tensor."""
    if entry.is_expert:
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


class _AloneDataParallel(DistributedDataParallel):
    """With one data rank there is nothing to reduce, and gloo would still copy every gradient."""

    def finish_grad_sync(self, *arguments: Any, **options: Any) -> None:
        pass


def _finish_gradients(is_split: bool, models: Any, *arguments: Any, **options: Any) -> None:
    refuse_lost_gradients(each for model in models for each in model.param_to_bucket_group)
    if is_split:
        finalize_model_grads(models, *arguments, **options)


def _wait_for_all(wait: Callable[[Any], None], modules: list[Any], *unused: Any) -> None:
    for module in modules:
        wait(module)


class Replicas:
    """This rank's chunks, wrapped for data parallelism."""

    def __init__(self, chunks: Sequence[Any], parallel: ParallelOptions) -> None:
        has_peers = parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
        self.is_sharded = has_peers and parallel.distributed_optimizer
        self.gathers_in_forward = has_peers and parallel.overlap_param_gather
        overlaps = has_peers and parallel.overlap_grad_reduce
        wrapper = DistributedDataParallel if has_peers else _AloneDataParallel
        config = chunks[0].config
        self.models, self._watched = [], []
        for index, chunk in enumerate(chunks):
            options = DistributedDataParallelConfig(
                grad_reduce_in_fp32=True,
                use_distributed_optimizer=self.is_sharded,
                overlap_grad_reduce=overlaps,
                overlap_param_gather=self.gathers_in_forward,
            )
            self.models.append(wrapper(config, options, chunk, disable_bucketing=index > 0))
            for parameter in chunk.parameters():
                point_parts_at(parameter)
                if parameter.requires_grad:
                    self._watched.append(watch_gradient(parameter, overlaps))
        config.finalize_model_grads_func = partial(_finish_gradients, parallel.world_size > 1)
        if overlaps:
            pauses = [model.no_sync for model in self.models]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]

    def wait_for_weights_by_layer(self) -> None:
        """Before each layer in place of each module, since a compiled graph cannot wait."""
        for model in self.models if self.gathers_in_forward else ():
            wait = model._make_forward_pre_hook()
            for _, layer in model.module.numbered_layers():
                for module in layer.modules():
                    model.remove_forward_pre_hook_handles[module].remove()
                layer.register_forward_pre_hook(partial(_wait_for_all, wait, list(layer.modules())))

    def zero_gradients(self) -> None:
        for model in self.models:
            model.zero_grad_buffer()

    def gather_weights(self) -> None:
        if self.is_sharded:
            for model in self.models:
                model.start_param_sync(force_sync=True)

    def owned_ranges(self) -> Iterator[tuple[Tensor, int, int, bool]]:
        """The flat ranges that this rank updates, and whether it is the first data rank to."""
        for model in self.models:
            for buffer in (*model.buffers, *model.expert_parallel_buffers):
                group = buffer.data_parallel_group
                for parameter, (first, end, bucket_index) in buffer.param_index_map.items():
                    low, size = first, end - first
                    if self.is_sharded:
                        # Reduce-scatter and all-gather cut each bucket into equal parts.
                        bucket = buffer.buckets[bucket_index]
                        size = bucket.grad_data.numel() // group.size()
                        low = bucket.offset + group.rank() * size
                    for owned in ranges_by_part(parameter, low - first, low + size - first):
                        yield *owned, self.is_sharded or group.rank() == 0
