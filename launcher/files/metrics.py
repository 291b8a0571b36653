"""A run's records of its steps, and which keys of metrics.jsonl are the loop's own."""

import json
import mmap
import os
import re
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import UserError

# Files with a line of JSON for a step, in the order of the steps.
STEP_RECORDS = METRICS_NAME, DOCUMENTS_NAME, SPIKES_NAME = (
    "metrics.jsonl",
    "documents.jsonl",
    "spikes.jsonl",
)

# They measure the machine, so they differ between two runs that learn the same.
MEASURED_KEYS = (
    *("tokens_per_s", "tflops", "mfu", "peak_memory_bytes"),
    *("data_seconds", "passes_seconds", "update_seconds"),
)
# What the loop writes about a step. An objective's metrics stand beside them.
LOOP_KEYS = (
    *("step", "loss", "lr", "grad_norm", "loss_scale", "skipped", "spike", "global_batch_size"),
    *("passed_over", "tokens", *MEASURED_KEYS),
    *("balancing_loss", "sequence_balancing_loss", "expert_load_max", "expert_load_min"),
    *("mtp_loss", "added_loss", "indexer_loss"),
)
HELD_OUT_PREFIXES = ("val_", "test_", "initial_val_")


def is_metric_name(name: object) -> bool:
    """Whether an objective may use it: neither it nor its held-out forms can be another key."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) is not None
        and name not in LOOP_KEYS
        and not name.startswith(HELD_OUT_PREFIXES)
        and not name.endswith("_ema")
    )


def read_metrics(run_dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, without one that is half written."""
    try:
        lines = Path(run_dir, METRICS_NAME).read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from error
    return [json.loads(line) for line in lines]


def drop_lines_after(path: Path, last_step: int) -> int:
    """Cut the file back to a checkpoint's step. Returns the furthest step that it held."""
    if not path.exists() or path.stat().st_size == 0:
        return 0
    furthest_step = 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            try:
                step = int(json.loads(text[start:end])["step"])
            except (ValueError, KeyError, TypeError):
                pass  # torn by a crash
            else:
                furthest_step = max(furthest_step, step)
                if last_step and step <= last_step:
                    break
            end = start
    os.truncate(path, end)
    return furthest_step


def last_step_in(path: Path) -> int:
    """0 if the file has no whole line."""
    step = 0
    with suppress(OSError), path.open("rb") as file:
        for line in deque(file, maxlen=2):
            with suppress(ValueError, KeyError, TypeError):
                step = int(json.loads(line)["step"])
    return step
