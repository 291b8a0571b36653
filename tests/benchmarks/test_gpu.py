"""`make bench ARGS=gpu`, in the shrunken form that a CPU runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import pretrain
from benchmarks.contenders import peak_gigabytes
from benchmarks.gpu.peer import add_adapters
from benchmarks.gpu.workloads import WORKLOADS
from launcher import Config
from launcher.options.finetune import LoraOptions
from launcher.planning.plan import make_plan

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_shrunken_form_gives_every_figure_without_a_network(tmp_path):
    output = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks", "gpu", "--device=cpu", f"--output={output}"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *trainings, update = map(json.loads, output.read_text().splitlines())
    assert [each["case"] for each in trainings] == [each.name for each in WORKLOADS]
    for each in trainings:
        detail = each["detail"]
        assert each["case"] in done.stdout and each["target"] is None
        assert each["ratio"] == pytest.approx(detail["tokens_per_s"] / detail["peer_tokens_per_s"])
        assert each["ratio"] == pytest.approx(detail["mfu"] / detail["peer_mfu"])
        assert 0 < detail["mfu"] < 1 and detail["gigabytes"] > 0 and detail["peer_gigabytes"] > 0
    assert update["case"].startswith("update") and update["ratio"] > 0


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda each: each.name)
def test_each_full_size_is_valid_and_leaves_room_on_80_gb(workload, tmp_path):
    sections = workload.sections(tmp_path / "tokens")
    sections["train"]["device"] = "cuda"
    gigabytes = make_plan(Config(**sections), "cuda").memory.total / 1e9
    assert gigabytes < (50 if workload.two_fit else 60)


@pytest.mark.slow
def test_stock_megatron_takes_a_workload(tmp_path):
    sections = WORKLOADS[1].shrunken().sections(tmp_path / "tokens")
    sections["train"]["precision"] = "fp32"
    assert peak_gigabytes("cpu", (pretrain.stock_megatron, False, sections), steps=2) > 0


def test_megatron_is_no_peer_on_a_gpu_without_transformer_engine(monkeypatch, capsys):
    monkeypatch.setattr(pretrain, "find_spec", lambda name: None)
    assert pretrain.megatron_is_a_peer("cpu") and not pretrain.megatron_is_a_peer("cuda")
    assert "Transformer Engine is not installed" in capsys.readouterr().err


@pytest.mark.slow
def test_the_peers_adapters_are_pefts():
    peft = pytest.importorskip("peft")
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    ours, theirs = LlamaForCausalLM(shape), LlamaForCausalLM(shape)
    theirs.load_state_dict(ours.state_dict())
    add_adapters(ours, LoraOptions(rank=4, alpha=12))
    theirs = peft.get_peft_model(
        theirs, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    )
    trained = (
        [each for each in model.parameters() if each.requires_grad] for model in (ours, theirs)
    )
    for own, other in zip(*trained, strict=True):
        own.data = other.data = torch.randn_like(other)
    ids = torch.arange(8)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)
