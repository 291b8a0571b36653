"""Runs the manual's tutorials as they are written, and compares the output that they show."""

import csv
import json
import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from tests.launch.commands import launch, metrics, summary
from tests.support import manual

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def real_model():
    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{MODEL} can't be downloaded: {error}")


def outline(text):
    """Without what depends on the machine: numbers, their units, and the spaces that align them."""
    text = re.sub(r"\d[\d,]*(\.\d+)?(e[-+]\d+)?[kM]?", "0", text)
    return re.sub(r" +", " ", text).strip()


def follow(page, folder, shrunken=None):
    """Runs each of its shell blocks in `folder`, and gives what they printed."""
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
    }
    bash, printed, set_earlier = ("bash", "-euo", "pipefail", "-c"), [], ""
    assert all(words in manual.page(page) for words in shrunken or {})
    for (language, code), (next_language, shown) in pairwise([*manual.blocks(page), ("", "")]):
        if language != "sh":
            continue
        for words, smaller in (shrunken or {}).items():
            code = code.replace(words, smaller)
        shown = shown if next_language == "text" else ""
        status = 2 if shown.startswith("Error:") else 0
        ended = launch(folder, set_earlier + code, program=bash, variables=variables, status=status)
        set_earlier += "".join(re.findall(r'^[A-Z]+="[^"]*"\n', code, re.MULTILINE))
        for line in shown.splitlines():
            pattern = ".*".join(map(re.escape, map(outline, line.split("..."))))
            assert re.search(pattern, outline(ended.output)), f"{line}\n\n{ended.output}"
        printed.append(ended.output)
    return printed


def test_pretrain_and_compare_optimizers(tmp_path):
    follow("pretrain.md", tmp_path)
    with (tmp_path / "runs/sweep/sweep.csv").open() as table:
        best, *others = csv.DictReader(table)
    assert (best["job"], best["optimizer"], len(others)) == ("9", "muon", 9)
    assert (tmp_path / "model/model.safetensors").exists()


def test_fine_tune_and_score(tmp_path, real_model):
    *_, scored, _, answered = follow("fine-tune.md", tmp_path)
    tuned, base = map(float, re.findall(r"exact_match +([\d.]+)", scored))
    assert tuned >= 0.9 and base == 0
    assert "1969-07-20" in answered


def test_from_a_laptop_to_a_cluster(tmp_path, real_model):
    pytest.importorskip("submitit")
    shrunken = {
        "doctor --train\n": "doctor --train --only all_reduce\n",
        # There is no Slurm to submit to.
        "hydra/launcher=slurm $JOB": "hydra/launcher=slurm $JOB --cfg job",
    }
    follow("cluster.md", tmp_path, shrunken)
    assert summary(tmp_path / "runs/rehearsal")["step"] == 20
    assert summary(tmp_path / "runs/local/0")["status"] == "finished"


def test_move_over(tmp_path, real_model):
    follow("move-over.md", tmp_path)
    first, *_, last = metrics(tmp_path / "runs/megatron", "loss")
    assert last < first - 1
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 8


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
