"""How many tokens a teacher's log-probabilities are stored for, without a long read. No torch."""

import numpy as np

from launcher.data.batches.collate import IGNORED, Rows
from launcher.data.batches.loader import Data
from launcher.data.batches.sample_rows import SampleRows
from launcher.data.batches.split import evenly_spaced

# Of a larger source, this many samples stand for all.
COUNTED_SAMPLES = 2000


def stored_tokens(data: Data) -> int:
    """Shuffled text is cut into other rows in each epoch. Any other row is stored once."""
    repeats = data.request.conversations or data.request.dataset.no_shuffle
    usage = data.course.usage(max(data.total_steps, data.course.start.step), estimate=True)
    epochs = {each["name"]: each["epochs"] for each in usage}
    total = 0.0
    for name, rows in data.parts["train"].items():
        read = epochs.get(name, 0)
        total += _trained_tokens(rows) * (min(read, 1) if repeats else read)
    for part in ("validation", "test"):
        for name, rows in data.parts[part].items():
            total += _trained_tokens(rows) * len(data.evaluated_rows(part, name)) / len(rows)
    return round(total)


def _trained_tokens(rows: Rows) -> float:
    if not isinstance(rows, SampleRows):
        return rows.tokens
    labels, count = rows.source.labels, min(rows.units, COUNTED_SAMPLES)
    assert labels is not None
    samples = rows.samples[evenly_spaced(count, rows.units)]
    return sum(np.count_nonzero(labels[each] != IGNORED) for each in samples) * rows.units / count
