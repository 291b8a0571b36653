"""A rank's memory, set against what the plan needs."""

import logging

import torch

from launcher.devices.precision import DTYPES, compute_dtype
from launcher.engine.rank import Rank
from launcher.planning.memory_advice import (
    Capacity,
    advice_after_failure,
    host_advice,
    warning_before_start,
)
from launcher.schema import Config

log = logging.getLogger(__name__)


def device_capacity(config: Config, device: torch.device) -> Capacity:
    if device.type == "cpu":
        return Capacity.of_cpu(config)
    dtype = compute_dtype(config.train.precision, device)
    precision = next(name for name, known in DTYPES.items() if known == dtype)
    properties = torch.get_device_module(device).get_device_properties(device)
    return Capacity(device.type, precision, properties.total_memory)


def warn_if_too_large(config: Config, rank: Rank, trains: bool = True) -> None:
    """Rank 0 warns when the plan is over the smallest device. It is an estimate, so no refusal."""
    own = device_capacity(config, rank.device)
    smallest = Capacity(own.device, own.precision, min(rank.gather_json(own.memory_bytes)))
    if rank.index == 0 and (warning := warning_before_start(config, smallest, trains)):
        log.warning("%s", warning)


def out_of_memory_advice(config: Config, device: torch.device, memory: str, trains: bool) -> str:
    """`memory` is the one that ran out: "host" or "device"."""
    if memory == "host":
        return host_advice(config, device.type)
    return advice_after_failure(config, device_capacity(config, device), trains)
