"""A user's callback that writes down what its process is like, and can leak, crash or wait."""

import json
import os
import time
from pathlib import Path

import psutil
import torch

import launcher

# Closed only when Python ends.
unclosed = []
if os.environ.get("ON_IMPORT") == "variable":
    os.environ["FOR_TORCH"] = "1"


class Witness(launcher.Callback):
    def on_start(self, training):
        from launcher.engine.patching import _applied

        seen = {
            "pid": os.getpid(),
            "server": os.getppid(),
            "is_forked": "launcher.launch.fork_server" in psutil.Process().cmdline(),
            "variables": dict(os.environ),
            "threads": torch.get_num_threads(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "patches": sorted(_applied),
            "has_leak": hasattr(torch, "leak"),
        }
        torch.leak = os.environ["LEAK"] = "left by another job"
        unclosed.append((training.folder / "seen.json").open("w"))
        unclosed[-1].write(json.dumps(seen))
        print("a line", end="", flush=True)
        print(" in two parts")

    def on_step(self, training):
        crashed = training.folder / "crashed"
        is_chosen = os.environ.get("CRASHING_SEED") == str(training.config.train.seed)
        if is_chosen and not crashed.exists():
            crashed.touch()
            os.kill(os.getppid(), 9)
            time.sleep(60)
        if meeting := os.environ.get("MEETING"):
            # Only jobs that run at the same time get past this.
            Path(meeting, training.folder.name).touch()
            while len(os.listdir(meeting)) < 2:
                time.sleep(0.02)
