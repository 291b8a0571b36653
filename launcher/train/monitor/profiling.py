"""`logging.profile`: traces of some steps, under profile/ in the run's folder."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.devices.tracing import OperatorCost, Recording, start_trace
from launcher.engine.rank import Rank
from launcher.options.logging import LoggingOptions

COSTLIEST_OPERATORS = 10

log = logging.getLogger(__name__)


class Profiler:
    """All ranks call its methods together. Each start of a run traces its own part of the range."""

    def __init__(self, options: LoggingOptions, rank: Rank, run_dir: Path) -> None:
        self._rank, self._root = rank, run_dir / "profile"
        self._wanted = range(0)
        if options.profile is not None:
            self._wanted = range(options.profile[0], options.profile[1] + 1)
        self._is_chosen = rank.index in options.profiled_ranks(rank.world_size)
        self._steps: list[int] = []
        self._trace: Recording | None = None
        self._is_recording = False

    def warn_of_passed_steps(self, steps_done: int, branch_from: str | None) -> None:
        passed = range(self._wanted.start, min(self._wanted.stop, steps_done + 1))
        if self._rank.index > 0 or not passed:
            return
        traced = _traced_steps(self._root)
        if branch_from is not None:  # a branch inherits the range from its parent
            traced |= _traced_steps(Path(branch_from).parent.parent / self._root.name)
        if missed := sorted(set(passed) - traced):
            log.warning(
                "logging.profile: the run goes on from step %d, so it is too late to trace %s.",
                steps_done + 1,
                _steps_text(missed),
            )

    def before_step(self, step: int) -> None:
        if step not in self._wanted:
            return
        if not self._is_recording and self._is_chosen:
            self._trace = start_trace(self._rank.device, self._root / f".rank_{self._rank.index}")
        self._is_recording = True
        self._steps.append(step)

    def after_step(self, step: int, is_last: bool) -> None:
        if is_last or step + 1 not in self._wanted:
            self.close()

    def write(self) -> None:
        """Writes a trace that has ended. That is slow, so a run that must stop saves first."""
        if self._is_recording or not self._steps:
            return
        steps, self._steps = self._steps, []
        folder = self._root / f"steps_{steps[0]}_to_{steps[-1]}"
        table = problem = None
        if self._trace is not None:
            trace, self._trace = self._trace, None
            stem = folder / f"rank_{self._rank.index}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                title = (
                    f"The costliest operators of rank {self._rank.index} in {_steps_text(steps)}"
                )
                table = f"{title}:\n{operator_table(trace.write(stem))}"
                stem.with_suffix(".txt").write_text(f"{table}\n")
            except OSError as error:
                problem = f"logging.profile: the trace of rank {self._rank.index} failed: {error}"
        tables, problems = zip(*self._rank.gather_json([table, problem]), strict=True)
        if self._rank.index == 0:
            for each in filter(None, problems):
                log.warning("%s", each)
            if first := next(filter(None, tables), None):
                log.info("%s\nEach chosen rank's trace is in %s.", first, folder)

    def close(self) -> None:
        """Stops the recording, if there is one."""
        if self._is_recording and self._trace is not None:
            self._trace.stop()
        self._is_recording = False


def _traced_steps(root: Path) -> set[int]:
    names = (path.name for path in root.glob("steps_*"))
    ranges = filter(None, (re.fullmatch(r"steps_(\d+)_to_(\d+)", name) for name in names))
    return {step for found in ranges for step in range(int(found[1]), int(found[2]) + 1)}


def operator_table(costs: Sequence[OperatorCost]) -> str:
    total = sum(cost.seconds for cost in costs) or 1.0
    lines = [f"{'share':>8} {'ms':>10} {'calls':>8}  operator"]
    for name, calls, seconds in sorted(costs, key=lambda cost: -cost.seconds)[:COSTLIEST_OPERATORS]:
        lines.append(f"{seconds / total:8.1%} {seconds * 1000:10.2f} {calls or '':>8}  {name}")
    return "\n".join(lines)


def _steps_text(steps: Sequence[int]) -> str:
    return f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
