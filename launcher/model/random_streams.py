"""The random numbers of dropout, which a layer that is recomputed must draw again."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel

from launcher.engine.gradient_hooks import NO_BACKWARD, current_backward
from launcher.errors import UserError

TENSOR_RANKS_STREAM = "model-parallel-rng"

# Hashes of the states from which this step's forward passes drew.
_states_in_forward: set[int] = set()


def seed_streams(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    _states_in_forward.clear()


def own_random_stream(is_sequence_parallel: bool) -> AbstractContextManager[Any]:
    """Inside it, each tensor rank draws other random numbers.

    Under sequence parallelism all layers already run in it. Entering it again there would make
    recomputation draw other numbers than forward did.
    """
    if is_sequence_parallel:
        return nullcontext()
    tracker = tensor_parallel.get_cuda_rng_tracker()
    state = hash(tracker.get_states()[TENSOR_RANKS_STREAM].numpy().tobytes())
    if current_backward() == NO_BACKWARD:
        _states_in_forward.add(state)
    elif state not in _states_in_forward:
        raise UserError(
            "model.spec: a layer with dropout is recomputed without Megatron's random state, as by "
            "torch.utils.checkpoint, so its gradients would be wrong. Recompute with Megatron's "
            "tensor_parallel.checkpoint."
        )
    return tracker.fork(TENSOR_RANKS_STREAM)
