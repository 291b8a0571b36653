"""Peak memory of the pretraining and SFT cases. Peers keep glibc's defaults, their smallest."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from benchmarks import pretrain, sft
from benchmarks.contenders import Contender, Trainer, ours
from benchmarks.harness import Result

# The optimizer's state exists from the second step on.
PRETRAINING_STEPS = 2


def _peak_gigabytes(steps: int, trainer: Trainer, *arguments: Any) -> float:
    with closing(Contender(trainer, *arguments)) as contender:
        for _ in range(steps):
            contender()
    return contender.peak_gigabytes


def _result(case: str, peer: str, our_peak: float, peak: float, target: float | None) -> Result:
    return Result(
        case, peer, peak / our_peak, target, {"gigabytes": our_peak, "peer_gigabytes": peak}
    )


def cases(device: str) -> Iterator[Result]:
    rows, steps, setting = sft.sample_rows(), sft.ROUNDS + 1, "one row at a time"
    with sft.our_sections(device, rows) as sections:
        our_peak = _peak_gigabytes(steps, ours, device, sections)
    peak = _peak_gigabytes(steps, sft.trl, device, rows, setting, False)
    yield _result(
        "SFT, memory", f"TRL, {setting}", our_peak, peak, 1.0 if device == "cpu" else None
    )

    our_peak = _peak_gigabytes(PRETRAINING_STEPS, ours, device, pretrain.sections(device))
    for name, peer, target in (
        ("stock Megatron", pretrain.stock_megatron, 2.0 if device == "cpu" else None),
        ("transformers", pretrain.transformers_llama, None),
    ):
        peak = _peak_gigabytes(PRETRAINING_STEPS, peer, device, False)
        yield _result("pretraining, memory", name, our_peak, peak, target)
