"""A user's loss function under which each fault that faults.json lists strikes once.

A fault is {"step", "rank", "place", "kind"}. A file in struck/ says that it has struck.
"""

import json
import os
import re
import signal
import time
import traceback
from functools import cache
from pathlib import Path

import psutil

PLACES = {"Loop.train_step": "step", "Evaluations.validate": "evaluation"}


def strike(step, place):
    here = {"step": step, "place": place, "rank": int(os.environ.get("RANK", "0"))}
    for number, fault in enumerate(json.loads(Path("faults.json").read_text())):
        if here.items() <= fault.items() and not (mark := Path("struck", str(number))).exists():
            mark.write_text(str(os.getpid()))
            KINDS[fault["kind"]]()


def drop_node():
    """Its parent dies with no word to the others, and takes the ranks with it."""
    ours = [p for p in psutil.Process().parents() if "launcher" in p.cmdline()]
    ours[0].kill()
    time.sleep(600)


def raise_own_error():
    raise ZeroDivisionError("the user's code broke")


KINDS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "hang": lambda: time.sleep(600),
    "dawdle": lambda: time.sleep(float(os.environ["DAWDLE_SECONDS"])),
    "drop": drop_node,
    "raise": raise_own_error,
}


@cache
def strike_in_saves():
    """With this rank's share on disk, and the checkpoint not yet published."""
    from launcher.train.state import saving

    write = saving.write_pieces

    def write_and_strike(folder, *arguments):
        written = write(folder, *arguments)
        strike(int(re.search(r"\d+", folder.name)[0]), "save")
        return written

    saving.write_pieces = write_and_strike


def loss(losses, batch):
    strike_in_saves()
    # A user's loss is not told the step.
    for frame, _ in traceback.walk_stack(None):
        if place := PLACES.get(frame.f_code.co_qualname):
            strike(frame.f_locals["step"], place)
    return losses.sum(), (batch["labels"] != -100).sum()
