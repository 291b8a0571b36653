"""spikes.jsonl, and the warnings that name a spike's documents."""

import json
import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from launcher.data.batches.loader import Data, RowDocuments
from launcher.files.metrics import SPIKES_NAME, drop_lines_after
from launcher.train.step.spikes import Spike

# A noisy run must not bury its other messages.
MOST_WARNINGS, WITHIN_STEPS = 5, 100
SOURCES_SHOWN, RANGES_SHOWN = 4, 16

log = logging.getLogger(__name__)


class SpikeLog:
    """Rank 0's record of the spikes. It looks their documents up itself, so no rank sends any."""

    def __init__(self, run_dir: Path, data: Data, steps_done: int) -> None:
        self.path, self.data = run_dir / SPIKES_NAME, data
        self._warned_steps: deque[int] = deque(maxlen=MOST_WARNINGS)
        drop_lines_after(self.path, steps_done)

    def record(self, spike: Spike, samples: range, warn: bool = True) -> None:
        """`samples` are the step's places in the order of training."""
        rows = self.data.documents_of(samples)
        line: dict[str, Any] = asdict(spike) | {"document_ids": [row.ids for row in rows]}
        line["sources"] = _by_source(rows)
        line |= {key: None for key in ("loss", "grad_norm") if not math.isfinite(line[key])}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

        if not warn or self._has_warned_enough(spike.step):
            return
        self._warned_steps.append(spike.step)
        pause = (
            " For a while, further spikes are logged only in that file."
        ) * self._has_warned_enough(spike.step + 1)
        log.warning("%s %s%s", spike, name_documents(self.data, rows), pause)

    def _has_warned_enough(self, step: int) -> bool:
        warned = self._warned_steps
        return len(warned) == MOST_WARNINGS and step - warned[0] < WITHIN_STEPS


def name_documents(data: Data, rows: Iterable[RowDocuments]) -> str:
    shown = [f"{name}: {_as_ranges(found)}" for name, found in _by_source(rows).items()]
    if len(shown) > SOURCES_SHOWN:
        shown[SOURCES_SHOWN:] = [f"and those of {len(shown) - SOURCES_SHOWN} more source(s)"]
    return f"Its {data.document_noun}, counted from 0, are {'; '.join(shown)}. See {SPIKES_NAME}."


def _by_source(rows: Iterable[RowDocuments]) -> dict[str, list[int]]:
    numbers: dict[str, set[int]] = defaultdict(set)
    for row in rows:
        numbers[row.source].update(row.numbers)
    return {name: sorted(found) for name, found in numbers.items()}


def _as_ranges(numbers: Iterable[int]) -> str:
    """3, 7-9, 12 for sorted numbers, and only the first ranges of many."""
    by_offset = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in by_offset]
    text = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:RANGES_SHOWN]
    )
    left_out = sum(map(len, runs[RANGES_SHOWN:]))
    return f"{text} and {left_out:,} more" if left_out else text
