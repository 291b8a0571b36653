"""The order of a sweep's jobs, for its table, its page and its sweeper."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

# What a sweeper is told of a job without a result. Optuna would stop at a NaN or an exception.
WORST = math.inf
# A job ranks by the first of these that it has. The best checkpoint is the one that will be used.
RANKING_KEYS = ("best_val_loss", "val_loss", "loss")


def objective(result: Mapping[str, Any]) -> float:
    value = next((result[key] for key in RANKING_KEYS if result.get(key) is not None), WORST)
    return float(value) if math.isfinite(value) else WORST


def ranked(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Finished jobs, best first and with a `rank`, and then the others.

    Each row has a `status` and the `RANKING_KEYS`. Validation losses rank above training's.
    """
    ordered = sorted(
        rows, key=lambda row: (row["status"] != "finished", row["val_loss"] is None, objective(row))
    )
    return [
        {"rank": place if row["status"] == "finished" and objective(row) != WORST else None} | row
        for place, row in enumerate(ordered, start=1)
    ]
