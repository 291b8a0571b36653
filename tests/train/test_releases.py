"""A checkpoint does not depend on the Megatron release that wrote it."""

import os
import subprocess

import pytest
import torch

from tests.support.configs import losses, saved_tensors, small_config
from tests.support.ranks import ROOT

OTHER_PYTHON = os.environ.get("OTHER_RELEASE_PYTHON")
TRAIN_THERE = """
import json, sys
from launcher import Config, run
from launcher.releases import megatron_release
print(megatron_release())
run(Config.model_validate(json.load(sys.stdin)))
"""


@pytest.mark.engine
@pytest.mark.skipif(not OTHER_PYTHON, reason="OTHER_RELEASE_PYTHON names no second environment")
@pytest.mark.slow
@pytest.mark.both_releases
def test_a_run_moves_to_the_other_release_and_back(train, tmp_path):
    from launcher.releases import megatron_release

    # Not the demo, whose text comes with Python.
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} squared is {n * n}\n" for n in range(2000)))
    settings = (
        *("dataset.name=files", f"dataset.path={text}", "optimizer.name=fused_ema_adamw"),
        *("optimizer.lr=0.002", "parallel.nproc=2", "parallel.distributed_optimizer=true"),
    )
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    train(small_config(whole, *settings))
    for stop in (3, 8):
        config = small_config(moved, *settings, f"train.stop_after_steps={stop}")
        there = subprocess.run(
            [OTHER_PYTHON, "-c", TRAIN_THERE],
            input=config.model_dump_json(),
            cwd=ROOT,
            text=True,
            capture_output=True,
        )
        assert there.returncode == 0, there.stderr
        assert str(megatron_release()) not in there.stdout
        assert len(losses(moved)) == stop
        train(small_config(moved, *settings, f"train.stop_after_steps={stop + 2}"))
    assert losses(moved) == pytest.approx(losses(whole), abs=1e-4)
    torch.testing.assert_close(saved_tensors(moved), saved_tensors(whole), rtol=0, atol=1e-4)
