"""What the tests ask the device afterwards. The real package has none of this."""

import atexit
import json
import os
import sys
from collections import Counter
from pathlib import Path

# Each time the host would have waited for the device, as "what (file:function)".
syncs = []
# Calls of the fused operators, by name and layout.
calls = Counter()


class Timeline:
    """Each operator takes a millisecond, and counts as done only once the host has waited."""

    issued = done = 0
    # The operators' names, while the profiler records.
    traced = None


def note_operator(name):
    Timeline.issued += 1
    if Timeline.traced is not None:
        Timeline.traced.append(name)


def note_sync(what):
    Timeline.done = Timeline.issued
    frame = sys._getframe()
    while frame.f_back and not any(
        package in frame.f_code.co_filename for package in ("/launcher/", "/megatron/")
    ):
        frame = frame.f_back
    syncs.append(f"{what} ({Path(frame.f_code.co_filename).name}:{frame.f_code.co_name})")


def report_at_exit():
    if folder := os.environ.get("STAND_IN_REPORTS"):
        path = Path(folder, f"{os.getpid()}.json")
        atexit.register(lambda: path.write_text(json.dumps(calls)))
