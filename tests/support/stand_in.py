"""The stand-in NPU of tests/stand_in. Importing it changes torch for good, so only ranks do.

A command:   launch(folder, "train.device=npu", variables=stand_in_variables(devices=2))
A pool:      the fixtures `one_npu`, `two_npus` and `train_on_npu`
"""

import json
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def stand_in_variables(devices=1, memory_bytes=None, reports=None):
    """`reports` is a folder in which each rank counts its calls of the fused operators."""
    variables = {
        "PYTHONPATH": f"{ROOT}:{ROOT / 'tests' / 'stand_in'}",
        "CUDA_VISIBLE_DEVICES": "",
        "STAND_IN_DEVICES": devices,
        "STAND_IN_MEMORY_BYTES": memory_bytes,
        "STAND_IN_REPORTS": reports,
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def fused_calls(reports):
    return sum(
        (Counter(json.loads(path.read_text())) for path in reports.glob("*.json")), Counter()
    )
