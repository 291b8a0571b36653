"""Training speed on one GPU, with random weights and tokens, so that it needs no network.

On a CPU the same code runs on shrunken models. That shows that it works, and nothing of speed.
"""

import statistics
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import update
from benchmarks.contenders import Contender, Entrant, ours
from benchmarks.gpu.peer import compiled_transformers
from benchmarks.gpu.workloads import STEPS, TIMED_STEPS, WARM_UP_STEPS, WORKLOADS, Workload
from benchmarks.harness import Result, alternate
from benchmarks.pretrain import megatron_is_a_peer, stock_megatron
from launcher import Config
from launcher.data.storage.indexed import IndexedWriter
from launcher.planning.flops import flops_per_token
from launcher.train.monitor.throughput import peak_teraflops

OURS, TRANSFORMERS, MEGATRON = "ours", "compiled transformers", "Megatron with Transformer Engine"
TARGET = 1.3


class Measured(NamedTuple):
    tokens_per_second: float
    gigabytes: float


def _measure(
    device: str, entrants: Mapping[str, Entrant], compile_early: list[str]
) -> dict[str, Measured]:
    """Starting and compiling take most of the time, so those overlap. Each is timed alone."""
    with ExitStack() as stack:

        def start(name: str) -> Contender:
            trainer, *arguments = entrants[name]
            contender = stack.enter_context(closing(Contender(trainer, device, *arguments)))
            if name in compile_early:
                contender()
            return contender

        with ThreadPoolExecutor(len(entrants)) as threads:
            contenders = dict(zip(entrants, threads.map(start, entrants), strict=True))
        measured = {}
        for name, contender in contenders.items():
            seconds = alternate({name: contender}, TIMED_STEPS, WARM_UP_STEPS)[name]
            speed = contender.tokens[-1] / statistics.median(seconds)
            measured[name] = Measured(speed, contender.peak_gigabytes)
            contender.close()  # the next may need its memory
    return measured


def _write_random_tokens(prefix: Path, workload: Workload, vocab_size: int) -> None:
    """Text has few different tokens, which would load the experts otherwise than the peer's."""
    shape = STEPS * workload.rows_in_step, workload.length + 1
    with IndexedWriter(prefix, np.int32) as writer:
        for row in np.random.default_rng(0).integers(vocab_size, size=shape):
            writer.add(row)


def _results(device: str, workload: Workload) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        sections = workload.sections(Path(folder, "tokens"))
        config = Config(**sections)
        _write_random_tokens(Path(folder, "tokens"), workload, config.model.vocab_size)
        entrants: dict[str, Entrant] = {
            TRANSFORMERS: (compiled_transformers, sections),
            OURS: (ours, sections),
        }
        if device == "cuda" and workload.suits_megatron and megatron_is_a_peer(device):
            entrants[MEGATRON] = stock_megatron, False, sections
        early = [TRANSFORMERS, OURS] if workload.two_fit else [TRANSFORMERS]
        measured = _measure(device, entrants, early)
    # Of the peak in bf16 on both sides, so that FP8's gain shows.
    peak_flops = 1e12 * peak_teraflops(torch.device(device), "bf16")
    own = measured.pop(OURS)
    for peer, theirs in measured.items():
        detail = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu, shrunken"}
        for prefix, (speed, gigabytes) in (("", own), ("peer_", theirs)):
            detail |= {
                f"{prefix}tokens_per_s": speed,
                f"{prefix}mfu": speed * flops_per_token(config) / peak_flops,
                f"{prefix}gigabytes": gigabytes,
            }
        ratio = own.tokens_per_second / theirs.tokens_per_second
        yield Result(workload.name, peer, ratio, TARGET if device == "cuda" else None, detail)


def cases(device: str) -> Iterator[Result]:
    if device == "cpu":
        print(
            "gpu: on a CPU the models are shrunken, and the figures mean nothing", file=sys.stderr
        )
    failed = []
    for workload in WORKLOADS:
        try:
            yield from _results(device, workload.shrunken() if device == "cpu" else workload)
        except Exception:
            # A GPU may lack FP8 or the memory for one, which should not cost the others.
            traceback.print_exc()
            failed.append(workload.name)
    shapes = update.LAYER if device == "cpu" else update.SHAPES
    yield from update.ema_adamw(update.Model(device, shapes), with_copy=True)
    if failed:
        raise RuntimeError(f"These could not run: {'; '.join(failed)}")
