"""The manual's Python examples that no other test runs, as they stand.

Those of own-optimizers.md and objectives.md, `my_layers.py` and `starcoder2.py`
are run beside the tests of their subjects.
"""

import sys

import pytest
import torch
from safetensors.torch import load_file

from launcher.families.qwen3_moe import Qwen3Moe
from launcher.families.registry import FAMILIES
from tests.launch.commands import launch, summary
from tests.support.configs import small_config
from tests.support.manual import example
from tests.weights.huggingface.models import load_model, logits_of, sample_ids, save_model
from tests.weights.huggingface.runs import export, pretrained_config

pytestmark = [pytest.mark.slow, pytest.mark.engine]


def printed_by(code, folder):
    """As a user's script: in a process of its own, and with no `__main__` guard."""
    (folder / "example.py").write_text(code)
    return launch(folder, "example.py", program=[sys.executable]).stdout


def names_after(code):
    names = {}
    exec(code, names)
    return names


def test_training_from_python(tmp_path):
    printed = printed_by(example("configs.md", 'run_dir="runs/first"'), tmp_path)
    ended = summary(tmp_path / "runs/first")
    assert (ended["status"], ended["step"]) == ("finished", 200)
    assert float(printed.splitlines()[-1].split()[0]) == ended["val_loss"]


def test_reading_one_tensor(train, tmp_path):
    train(small_config(tmp_path / "runs/base", "optimizer.name=fused_ema_adamw", "train.steps=2"))
    (file,) = tmp_path.glob("runs/base/checkpoints/step_2/*.safetensors")
    stored = load_file(file)["ema_model/decoder.final_layernorm.weight"]
    code = example("files.md", "CheckpointReader")
    assert printed_by(code, tmp_path) == f"{stored}\n"


def test_an_export_answers_in_a_pipeline_and_an_adapter_loads_in_peft(
    train, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    base, run, ids = save_model(tmp_path / "base", "qwen3"), tmp_path / "out", sample_ids()
    train(pretrained_config(run, tmp_path / "base", "finetune.name=lora", "optimizer.lr=2e-2"))
    merged = logits_of(load_model(export(run, tmp_path / "tuned")), ids)
    export(run, tmp_path / "adapter", "--adapter")

    adapted = names_after(example("lora.md", "AutoPeftModelForCausalLM"))["model"]
    torch.testing.assert_close(logits_of(adapted, ids), merged, atol=1e-4, rtol=0)
    assert (merged - logits_of(base, ids)).abs().max() > 0.1

    capsys.readouterr()
    names_after(example("huggingface.md", "import pipeline"))
    assert capsys.readouterr().out.strip()


def test_every_third_layer_of_a_mixture_is_dense(tmp_path, monkeypatch):
    layer = names_after(example("families.md", "number % 3"))["layer"]
    family = type("EveryThird", (Qwen3Moe,), {"model_type": "every_third", "layer": layer})
    monkeypatch.setitem(FAMILIES, "every_third", family())
    shape = "model.family=every_third", "model.num_layers=4", "model.moe.num_experts=4"
    names = small_config(tmp_path, *shape, "model.qk_norm=true").description.tensors
    routed = [f"decoder.layers.{number}.mlp.router.weight" in names for number in range(4)]
    assert routed == [False, True, True, False]
