"""The device's generator, which is apart from the host's."""

from contextlib import contextmanager

import torch

__all__ = ["get_rng_state", "manual_seed", "manual_seed_all", "set_rng_state"]

_generator = torch.Generator()


def manual_seed(seed):
    _generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device="npu"):
    return _generator.get_state()


def set_rng_state(new_state, device="npu"):
    _generator.set_state(new_state)


@contextmanager
def drawing_on_host():
    held = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(held)
