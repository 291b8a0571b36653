"""One rank: its device, and its process groups."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.devices.hardware import find_device
from launcher.devices.precision import require_precision
from launcher.devices.variables import device_variables
from launcher.engine.imports import import_megatron
from launcher.engine.on_cpu import keep_freed_memory
from launcher.engine.patching import undo_patches
from launcher.engine.release_differences import forget_expert_metrics
from launcher.errors import TrainingError, UserError
from launcher.patches import select_patches
from launcher.schema import Config

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Rank:
    """This process among the run's ranks, and the small collectives that keep them in step."""

    index: int
    local_index: int
    world_size: int
    device: torch.device

    @classmethod
    def alone(cls, device: torch.device) -> "Rank":
        return cls(0, 0, 1, device)

    def barrier(self) -> None:
        self.gather_json(None)

    def sum_over_ranks(self, tensor: torch.Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def all_to_all(
        self, sent: torch.Tensor, sent_sizes: list[int], sizes: list[int]
    ) -> torch.Tensor:
        """Sends each rank its run of `sent`. Gives the runs from each rank, one after another."""
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, sent_sizes)
        return received

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value. As JSON, because torch's object collectives unpickle."""
        text = bytearray(json.dumps(value).encode())
        if self.world_size == 1:
            return [json.loads(text)]
        longest = torch.tensor([len(text)], dtype=torch.int32, device=self.device)
        dist.all_reduce(longest, op=dist.ReduceOp.MAX)
        mine = torch.frombuffer(text.ljust(int(longest)), dtype=torch.int8).to(self.device)
        everyone = [torch.empty_like(mine) for _ in range(self.world_size)]
        dist.all_gather(everyone, mine)
        return [json.loads(part.cpu().numpy().tobytes()) for part in everyone]

    def broadcast_json(self, value: Any) -> Any:
        return self.gather_json(value if self.index == 0 else None)[0]

    def together(self, work: Callable[[], Result]) -> Result:
        """Run `work`. If it fails for a known reason on any rank, it does so on all."""
        kinds = {"user": UserError, "training": TrainingError}
        try:
            result = work()
        except (UserError, TrainingError) as error:
            self.gather_json(["user" if isinstance(error, UserError) else "training", str(error)])
            raise
        for kind, message in filter(None, self.gather_json(None)):
            raise kinds[kind](message)
        return result


@contextmanager
def start_rank(config: Config, on_joined: Callable[[Rank], None] | None = None) -> Iterator[Rank]:
    """Patch and import Megatron, and join the other ranks.

    `on_joined` runs before the layout's groups are made, which ranks that disagree would hang in.
    If torch's process group already exists it is used, and left in place.
    """
    index, local_index = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size != config.parallel.world_size:
        raise UserError(
            f"parallel.nproc: the config is for {config.parallel.world_size} rank(s), "
            f"but {world_size} were started."
        )
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ.update(device_variables(config))
    device = find_device(config.train.device, local_index, local_ranks)
    rank = Rank(index, local_index, world_size, device)
    _set_up_device(config, device)
    require_precision(config.train.precision, device)
    patches = select_patches(config, device.type)
    owns_group = not dist.is_initialized()
    try:
        import_megatron(patches)
        if owns_group:
            _join_ranks(rank, timedelta(minutes=config.parallel.timeout_minutes))
        if on_joined is not None:
            on_joined(rank)
        with _model_parallel_groups(config):
            yield rank
    finally:
        undo_patches(patches)
    # Not after an error: a peer may be gone, and then this would wait for it.
    if owns_group:
        dist.destroy_process_group()


def _set_up_device(config: Config, device: torch.device) -> None:
    is_deterministic = bool(config.megatron.get("deterministic_mode"))
    if is_deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(is_deterministic)
    if device.type == "cpu":
        keep_freed_memory()
        return
    torch.get_device_module(device).set_device(device)
    lengths_vary = config.finetune.variable_seq_lengths or config.dataset.reset_attention_mask
    if device.type == "cuda" and lengths_vary:
        # cuDNN's attention builds a plan for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)


def _join_ranks(rank: Rank, timeout: timedelta) -> None:
    dist.init_process_group(
        BACKENDS[rank.device.type],
        store=dist.HashStore() if rank.world_size == 1 else None,
        rank=rank.index,
        world_size=rank.world_size,
        timeout=timeout,
    )


@contextmanager
def _model_parallel_groups(config: Config) -> Iterator[None]:
    from megatron.core import parallel_state

    parallel = config.parallel
    # Only a user's own code could use gloo groups, and across nodes making them can fail.
    has_own_code = bool(config.plugins or config.model.spec or config.train.loss)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.interleaved_chunks,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        distributed_timeout_minutes=parallel.timeout_minutes,
        create_gloo_process_groups=has_own_code and not parallel.disable_gloo_group,
    )
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        forget_expert_metrics()
