"""The share of a step that is neither forward, backward nor the update."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from itertools import pairwise
from multiprocessing import get_context
from typing import Any

from benchmarks import pretrain
from benchmarks.contenders import our_loop
from benchmarks.harness import Result

BUDGET = 0.02


def _shares(device: str, sections: dict[str, Any]) -> list[float]:
    """Runs the real loop, and looks at the time from one step's metrics line to the next's."""
    with our_loop(device, sections) as loop, redirect_stdout(StringIO()):
        import torch

        from launcher.train.monitor.record import Monitor
        from launcher.train.ranks.stopping import StopRequest

        inside, marks = [0.0], []

        def timed(work: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                started = time.perf_counter()
                result = work(*arguments)
                torch.get_device_module(device).synchronize()
                inside[0] += time.perf_counter() - started
                return result

            return call

        class MarkingMonitor(Monitor):
            def record(self, line: dict[str, Any], stands_out: bool = False) -> None:
                marks.append((time.perf_counter(), inside[0]))
                super().record(line, stands_out)

        loop.passes._run, loop.updater.step = timed(loop.passes._run), timed(loop.updater.step)
        loop.state.replicas.zero_gradients = timed(loop.state.replicas.zero_gradients)
        steps = {"first_step": 0, "total_steps": loop.data.total_steps}
        loop.run(StopRequest(), MarkingMonitor(loop.config, loop.run_dir, facts={}, **steps))
    return [
        1 - (worked - worked_before) / (now - before)
        for (before, worked_before), (now, worked) in pairwise(marks)
    ]


def cases(device: str) -> Iterator[Result]:
    large = pretrain.sections(device)
    large["train"] |= {"steps": 4, "eval_batches": 0}
    demo = {"train": {"steps": 200, "eval_batches": 0}}
    for name, sections, target in (("SmolLM2-135M", large, 1.0), ("the demo", demo, None)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            share = statistics.median(process.submit(_shares, device, sections).result())
        case = f"time outside forward, backward and update, {name}"
        yield Result(case, "under 2% of a step", BUDGET / share, target, {"percent": 100 * share})
