"""Records the device's operators, each of which takes a tick of its clock."""

import csv
import json
import os
from enum import Enum
from pathlib import Path

from torch_npu._records import Timeline

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerAction = Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE")
HEADERS = ("Name", "Host Self Duration(us)", "Device Self Duration(us)")


def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True):
    def handle(names):
        folder = Path(dir_name, f"{worker_name or 'host'}_{os.getpid()}_0_ascend_pt")
        folder.mkdir(parents=True)
        (folder / "FRAMEWORK").write_text(json.dumps(names))
        if analyse_flag:
            analyse(dir_name)

    return handle


def analyse(profiler_path):
    for folder in Path(profiler_path).glob("*_ascend_pt"):
        (output := folder / "ASCEND_PROFILER_OUTPUT").mkdir()
        rows = [(name, 0, 1000.0) for name in json.loads((folder / "FRAMEWORK").read_text())]
        with (output / "operator_details.csv").open("w", newline="") as file:
            csv.writer(file).writerows([HEADERS, *rows])


class profile:
    def __init__(self, *, activities, schedule, on_trace_ready):
        assert all(isinstance(each, ProfilerActivity) for each in activities)
        self.schedule, self.on_trace_ready, self.step_num = schedule, on_trace_ready, 0

    def start(self):
        Timeline.traced = []

    def step(self):
        if self.schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE:
            self.on_trace_ready(Timeline.traced)
            Timeline.traced = None
        self.step_num += 1

    def stop(self):
        assert self.schedule(self.step_num) is ProfilerAction.NONE, "Incorrect schedule"
