"""Rules for the batch, its growth, and the run's length."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from launcher.migrate.draft import Migration, Missing, first_missing

_RAMP, _STEPS = "rampup-batch-size", "step-batch-size-schedule"
_MOST_STAGES = 10_000
_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_COUNT = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)([KMBT]?)"
# From how many samples on a batch size holds.
Thresholds = list[tuple[int, int]]


def fill_batch(draft: Migration) -> None:
    values = draft.values
    if _STEPS in draft.flags:
        _fill_growth(draft, _STEPS, _listed_thresholds, values.get("dataset.seq_length"))
    if "train.global_batch_size" not in values and "train.micro_batch_size" in values:
        micro = values["train.micro_batch_size"]
        ranks = [values.get(f"parallel.{key}", 1) for key in ("nproc", "nnodes")]
        splits = [values.get(f"parallel.{key}", 1) for key in ("tensor", "pipeline", "context")]
        missing = first_missing(micro, *ranks, *splits)
        size = missing or micro * max(math.prod(ranks) // max(math.prod(splits), 1), 1)
        draft.set("train.global_batch_size", size, comment="Megatron's default")
    if _RAMP in draft.flags and _STEPS not in draft.flags:
        _fill_growth(draft, _RAMP, _ramp_thresholds, values.get("train.global_batch_size"))
    if "train-samples" in draft.flags and "train.steps" not in values:
        steps = in_steps(draft, "", "train-samples")
        draft.set("train.steps", first_missing(steps) or int(steps), "train-samples")


def in_steps(draft: Migration, iterations: str, samples: str) -> Any:
    """A length from the run's start that the script gives in either unit, or None."""
    if iterations in draft.flags or samples not in draft.flags:
        return draft.flag(iterations)
    batch = draft.values.get("train.global_batch_size") or Missing("the script has no batch size")
    stages = draft.values.get("train.batch_schedule", [[1, batch]])
    return first_missing(draft.flag(samples), batch, stages) or _steps_for(
        draft.flag(samples), stages
    )


def _steps_for(samples: float, stages: Sequence[Sequence[int]]) -> float:
    for (first, size), (following, _) in zip(stages, [*stages[1:], (math.inf, 0)], strict=True):
        if samples <= (following - first) * size:
            break
        samples -= (following - first) * size
    return first - 1 + samples / size


def _fill_growth(
    draft: Migration, flag: str, read: Callable[[str, int], Thresholds], setting: Any
) -> None:
    words = draft.flag(flag)
    if missing := first_missing(words, setting or Missing(f"--{flag} needs a length or a batch")):
        draft.set("train.batch_schedule", missing, flag)
        return
    try:
        stages = _stages(read(" ".join(words), setting))
    except ValueError as error:
        draft.account("unsupported", str(error), flag)
        return
    draft.set("train.batch_schedule", stages, flag)
    draft.set("train.global_batch_size", max(size for _, size in stages))
    draft.notes.append(
        "The rate's schedule counts steps, and Megatron's counts samples. They agree at ends of "
        "warm-up and decay that are given in samples, and differ between them while the batch grows"
    )


def _ramp_thresholds(text: str, full_size: int) -> Thresholds:
    if not re.fullmatch(r"[0-9]{1,15}( [0-9]{1,15}){2}", text):
        raise ValueError("it takes a first size, an increment and a number of samples")
    first, increment, samples = map(int, text.split())
    count, rest = divmod(full_size - first, increment or 1)
    if rest or not (first and increment and 0 < count <= _MOST_STAGES):
        raise ValueError("its increments do not lead to --global-batch-size")
    return [(-(-samples * stage // count), first + stage * increment) for stage in range(count + 1)]


def _listed_thresholds(text: str, seq_length: int) -> Thresholds:
    """Megatron writes them in tokens."""
    thresholds = []
    for word in text.upper().replace(",", " ").split():
        if not (found := re.fullmatch(f"{_COUNT}:{_COUNT}", word)):
            raise ValueError("it takes TOKENS:BATCH_SIZE pairs")
        tokens, size = (int(float(found[at]) * _MULTIPLES[found[at + 1]]) for at in (1, 3))
        thresholds.append((tokens // seq_length, size))
    if not thresholds or min(thresholds)[0] or not all(size for _, size in thresholds):
        raise ValueError("it must start at 0 tokens, with sizes above 0")
    return sorted(thresholds)


def _stages(thresholds: Thresholds) -> list[list[int]]:
    """A step takes the last size whose threshold the steps before it have reached."""
    sizes: dict[int, int] = {}
    step, consumed = 1, 0
    for threshold, size in thresholds:
        if threshold > consumed:
            current = sizes[step]
            steps = -(-(threshold - consumed) // current)
            step, consumed = step + steps, consumed + steps * current
        sizes[step] = size
    return [[first, size] for first, size in sizes.items()]
