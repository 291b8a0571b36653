"""A user's loss function that the environment can make wait or fail at one of its calls."""

import os
import time
from itertools import count
from pathlib import Path

calls = count(1)


def loss(losses, batch):
    call, rank = next(calls), os.environ.get("RANK", "0")
    if os.environ.get("FAIL_ON_RANK") == rank and call == 2:
        raise ZeroDivisionError("the user's loss broke")
    if "HOLD" in os.environ and call == 2 and not Path(os.environ["HOLD"], "go").exists():
        folder = Path(os.environ["HOLD"])
        (folder / f"held-{rank}").write_text(f"{os.getpid()} {os.environ['OMP_NUM_THREADS']}")
        while not (folder / "go").exists():
            time.sleep(0.02)
    return losses.sum(), (batch["labels"] != -100).sum()


def greedy_loss(losses, batch):
    """Asks the real allocator for too much, unless the micro-batch is small."""
    if len(batch["labels"]) > 8:
        losses.new_empty(1 << 56)
    return losses.sum(), (batch["labels"] != -100).sum()
