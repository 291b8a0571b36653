"""Timing that holds on a noisy machine: contenders take turns, and only ratios are reported."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

SFT_DATA_VARIABLE = "BENCHMARK_SFT_DATA"


@dataclass(frozen=True)
class Result:
    case: str
    peer: str
    # Above 1, we are the better one.
    ratio: float
    target: float | None = None
    detail: dict[str, Any] = field(default_factory=dict)


def named_shape(name: str) -> dict[str, Any]:
    """The section that `model=NAME` gives."""
    return yaml.safe_load((Path(__file__).parents[1] / f"conf/model/{name}.yaml").read_text())


def precisions(device: str) -> tuple[str, ...]:
    """Those worth timing. In torch's plain bf16 loops, a peer's step would take minutes."""
    from launcher.devices.hardware import torch_loops_in_bf16

    return ("fp32",) if device == "cpu" and torch_loops_in_bf16() else ("bf16", "fp32")


def lacks_bf16(device: str, case: str) -> bool:
    """Whether the case must be left out, which it then says."""
    if is_missing := "bf16" not in precisions(device):
        print(f"{case}: left out, as torch has no fast bf16 on this processor", file=sys.stderr)
    return is_missing


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warmup_rounds: int = 1
) -> dict[str, list[float]]:
    """Seconds that each contender took in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(warmup_rounds + rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            if round_index >= warmup_rounds:
                seconds[name].append(time.perf_counter() - started)
    return seconds


def median_ratio(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """The median over rounds of their cost divided by ours."""
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
