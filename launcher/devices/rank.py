"""One rank: its device, and its process groups."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.devices.cpu import keep_freed_memory
from launcher.devices.imports import import_megatron
from launcher.devices.patching import undo_patches
from launcher.errors import TrainingError, UserError
from launcher.options.run import ParallelOptions
from launcher.patches import select_patches
from launcher.releases import forget_expert_metrics
from launcher.schema import Config

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Result = TypeVar("Result")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    index: int
    local_index: int
    world_size: int
    device: torch.device

    def barrier(self) -> None:
        self.gather_json(None)

    def sum_over_ranks(self, tensor: torch.Tensor) -> None:
        if self.world_size > 1:
            dist.all_reduce(tensor)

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


def _device_count(kind: str) -> int:
    if kind == "cuda":
        return torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        return int(import_module("torch_npu").npu.device_count())
    except Exception as error:  # without its driver, torch_npu raises errors of many kinds
        log.debug("No NPU: %r", error)
        return 0


def find_device(requested: str, local_index: int = 0, local_ranks: int = 1) -> torch.device:
    for kind in ("cuda", "npu"):
        if requested in (kind, "auto") and (count := _device_count(kind)):
            # A scheduler may show each rank only its own device.
            has_own_device = count == 1 and "SLURM_GPUS_PER_TASK" in os.environ
            if local_ranks > count and not has_own_device:
                raise UserError(
                    f"parallel.nproc: {local_ranks} ranks, but this node has {count} "
                    f"{kind.upper()} device(s). Lower it, or set train.device=cpu."
                )
            return torch.device(kind, local_index % count)
    if requested in ("cuda", "npu"):
        needs = "a CUDA build of torch and a GPU" if requested == "cuda" else "torch_npu and an NPU"
        raise UserError(
            f"train.device: no {requested.upper()} device was found; it needs {needs}. "
            "Use train.device=auto to take what is here."
        )
    return torch.device("cpu")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
        return torch.float32 if device.type == "cpu" or lacks_bf16 else torch.bfloat16
    return DTYPES[precision]


@contextmanager
def running_rank(config: Config, on_joined: Callable[[Rank], None] | None) -> Iterator[Rank]:
    """If torch's process group already exists it is used, and left in place."""
    index, local_index = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size != config.parallel.world_size:
        raise UserError(
            f"parallel.nproc: the config is for {config.parallel.world_size} rank(s), "
            f"but {world_size} were started."
        )
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = find_device(config.train.device, local_index, local_ranks)
    rank = Rank(index, local_index, world_size, device)
    _set_up_device(config, device)
    patches = select_patches(config, device.type)
    owns_group = not dist.is_initialized()
    try:
        import_megatron(patches)
        if owns_group:
            _join_ranks(rank, timedelta(minutes=config.parallel.timeout_minutes))
        if on_joined is not None:
            on_joined(rank)
        with _model_parallel_groups(config.parallel):
            yield rank
    finally:
        undo_patches(patches)
    # Not after an error: a peer may be gone, and then this would wait for it.
    if owns_group:
        dist.destroy_process_group()


def _set_up_device(config: Config, device: torch.device) -> None:
    is_deterministic = bool(config.megatron.get("deterministic_mode"))
    if is_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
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
def _model_parallel_groups(parallel: ParallelOptions) -> Iterator[None]:
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        virtual_pipeline_model_parallel_size=parallel.interleaved_chunks,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        distributed_timeout_minutes=parallel.timeout_minutes,
        create_gloo_process_groups=not parallel.disable_gloo_group,
    )
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        forget_expert_metrics()
