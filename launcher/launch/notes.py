"""How the parents of one run's ranks tell each other of a failure: in the folder that they share.

A rank only sees that its peer is gone, and under NCCL not even that. The notes say at once whether
to start again or to give up.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from launcher.checkpoint.restarts import History
from launcher.files.atomic import write_atomically
from launcher.hiding import without_secrets
from launcher.launch.job import Failure

RESTARTING_NAME = ".restarting.json"
GAVE_UP_NAME = ".gave-up.json"


def post(history: History, failure: Failure, gives_up: bool) -> None:
    """The first note stands, as the later ones tell of its effects."""
    is_known = reason_to_give_up(history) or (not gives_up and reason_to_restart(history))
    if history.run_dir is None or is_known:
        return
    lines = list(map(without_secrets, failure.lines))
    failure = replace(failure, lines=lines, node=failure.node or os.uname().nodename)
    note = {"command": history.name, "start": len(history.restarts), "failure": asdict(failure)}
    # Without the note, the others find out by their timeout.
    with suppress(OSError):
        name = GAVE_UP_NAME if gives_up else RESTARTING_NAME
        write_atomically(Path(history.run_dir, name), json.dumps(note))


def reason_to_give_up(history: History) -> Failure | None:
    return _read(history, GAVE_UP_NAME, None)


def reason_to_restart(history: History) -> Failure | None:
    """The failure that has ended the start after `history`."""
    return _read(history, RESTARTING_NAME, len(history.restarts))


def _read(history: History, name: str, start: int | None) -> Failure | None:
    if history.run_dir is not None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(Path(history.run_dir, name).read_bytes())
            if note["command"] == history.name and start in (None, note["start"]):
                return Failure(**note["failure"])
    return None
