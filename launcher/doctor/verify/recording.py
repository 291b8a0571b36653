"""What each layer computes, in a form that no layout or batching changes."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from launcher.engine.gradient_hooks import phase
from launcher.model.inputs.micro_batch import MicroBatch


class LayerTraces:
    """For each layer, one number for each real token: its output along a fixed direction."""

    def __init__(self) -> None:
        self.by_layer: dict[int, list[float]] = {}

    def add(self, number: int, tokens: Tensor) -> None:
        direction = torch.randn(tokens.shape[-1], generator=torch.Generator().manual_seed(0))
        self.by_layer.setdefault(number, []).extend(
            (tokens.detach().float().cpu() @ direction).tolist()
        )

    def watch(self, chunk: Any) -> None:
        """Each token is recorded on one of the ranks that hold it."""
        current: list[MicroBatch] = []
        chunk.register_forward_pre_hook(lambda _, arguments: current.insert(0, arguments[0]))
        is_split = chunk.config.sequence_parallel
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        own = parallel_state.get_tensor_model_parallel_rank()

        def record(number: int, outputs: tuple[Tensor, Any]) -> None:
            if phase.is_backward or (own and not is_split):
                return
            batch, source = current[0].batch, current[0].source
            is_real = torch.arange(batch["input_ids"].shape[1]) < batch["lengths"][:, None]
            is_own = (is_real.take(source) & (source >= 0)).t()
            # What a layer hands to later ones lies in further columns.
            stream = outputs[0][..., : chunk.config.hidden_size]
            self.add(number, stream.cpu()[is_own.chunk(ranks)[own] if is_split else is_own])

        # transformers' own layers have no numbers of ours.
        for number, layer in getattr(chunk, "numbered_layers", tuple)():
            if number < chunk.config.num_layers:
                layer.register_forward_hook(lambda _, __, outputs, n=number: record(n, outputs))
