"""The random numbers of dropout, which a layer that is recomputed must draw again."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel

from launcher.devices.kernels.blocked_attention import random_state
from launcher.engine.gradient_hooks import RECOMPUTE_ADVICE, phase
from launcher.errors import UserError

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
    return nullcontext() if is_sequence_parallel else tensor_parallel.get_cuda_rng_tracker().fork()


def announce_draw(device: torch.device) -> None:
    """Call it just before drawing. In backward, it refuses numbers that no forward pass drew."""
    if torch.compiler.is_compiling():
        return
    state = hash(random_state(device).numpy().tobytes())
    if not phase.is_backward:
        _states_in_forward.add(state)
    elif state not in _states_in_forward:
        raise UserError(
            "model.spec: a layer with dropout or jitter is recomputed with other random numbers, "
            f"so its gradients would be wrong. {RECOMPUTE_ADVICE}, which restores them."
        )
