"""Runs the manual's tutorials as they are written."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.launch.commands import launch, metrics, summary
from tests.support import manual

pytestmark = pytest.mark.slow


def follow(page, folder):
    """Runs each of its shell blocks in `folder`, and gives what they printed."""
    blocks = [code for language, code in manual.blocks(page) if language == "sh"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    bash = ("bash", "-euo", "pipefail", "-c")
    return [launch(folder, block, program=bash, variables=path).output for block in blocks]


def test_pretraining_from_start_to_end(tmp_path):
    *_, exported = follow("pretraining.md", tmp_path)
    ended, rates = summary(tmp_path / "runs/long"), metrics(tmp_path / "runs/long", "lr")
    assert (ended["status"], ended["step"]) == ("finished", 140)
    assert rates[10] == rates[99] > rates[119] > rates[139]
    read = {Path(source["name"]).name: source["tokens"] for source in ended["sources"]}
    step = 16 * 64
    wanted = {"web.txt": 75 + 40 / 6, "code.txt": 25 + 40 / 6, "books.txt": 40 * 4 / 6}
    assert read == pytest.approx({name: steps * step for name, steps in wanted.items()}, rel=0.02)
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert config["max_position_embeddings"] >= 256 and config["rope_theta"] == 40000
    assert "130, 135" in exported
