"""LoRA's two exports, for the families beyond Llama's kind."""

import warnings

import pytest
import torch

from tests.support import probes
from tests.support.configs import small_config
from tests.weights.huggingface.models import (
    assert_same_tensors,
    load_model,
    logits_of,
    read_tensors,
    sample_ids,
    save_model,
)
from tests.weights.huggingface.published import WRAPPERS, config_of, load_wrapper, save_wrapper
from tests.weights.huggingface.runs import NO_UPDATE, export, pretrained_config

pytestmark = pytest.mark.slow

ALL = "finetune.lora.also_train=[embedding,output_layer,norms,router]"
DENSE = "finetune.lora.also_train=[embedding,output_layer,norms]"
ROUTER = "finetune.lora.also_train=[router]"


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("deepseek_v2", ""),
        ("deepseek_v3", ALL),
        ("glm4_moe", ROUTER),
        ("qwen2_moe", ROUTER),
        ("mixtral", ROUTER),
        ("gemma2", DENSE),
        ("gpt_oss", f"{ALL} finetune.lora.dropout=0.1"),
        ("gpt_oss", "finetune.lora.targets=[linear_fc1]"),
        ("phi3", ""),
        ("qwen3_next", ALL),
        ("qwen3_5_moe_text", "finetune.lora.targets=[linear_qkv,linear_fc2]"),
        ("gemma3", DENSE),
        ("qwen3_5", DENSE),
        ("qwen3_5_moe", ALL),
    ],
)
def test_the_merged_export_and_the_adapter_in_peft_give_our_logits(
    tmp_path, one_rank, caplog, variant, settings
):
    from peft import AutoPeftModelForCausalLM, PeftModel

    base, run, ids = tmp_path / "base", tmp_path / "run", sample_ids()
    original = (save_wrapper if variant in WRAPPERS else save_model)(base, variant)
    overrides = ("finetune.name=lora", "train.steps=2", "optimizer.lr=2e-2", *settings.split())
    one_rank.train(pretrained_config(run, base, *overrides))
    (ours,) = one_rank.call(probes.logits, small_config(None, f"checkpoint.init_from={run}"), ids)
    assert (ours - logits_of(original, ids)).abs().max() > 0.1
    adapter = export(run, tmp_path / "adapter", "--adapter")
    assert "holds no config" not in caplog.text
    models = [load_model(export(run, tmp_path / "merged"))]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        if variant in WRAPPERS:
            models.append(PeftModel.from_pretrained(load_wrapper(base), adapter))
        models.append(AutoPeftModelForCausalLM.from_pretrained(adapter))
    for model in models:
        torch.testing.assert_close(logits_of(model, ids), ours, rtol=0, atol=1e-4)


def test_the_balancing_bias_does_not_force_the_weights_into_fp32(tmp_path, one_rank):
    save_model(tmp_path / "base", "glm4_moe", torch.bfloat16)
    one_rank.train(pretrained_config(tmp_path / "run", tmp_path / "base", *NO_UPDATE))
    assert config_of(export(tmp_path / "run", tmp_path / "out"))["dtype"] == "bfloat16"


def test_an_adapter_keeps_the_balancing_bias_and_names_what_its_base_lacks(
    tmp_path, one_rank, caplog
):
    base, run, bias = tmp_path / "base", tmp_path / "run", "mlp.gate.e_score_correction_bias"
    save_model(base, "glm4_moe")
    overrides = ("finetune.name=lora", ROUTER, "train.steps=1", "model.rope_theta=777")
    one_rank.train(pretrained_config(run, base, *overrides))
    adapter = read_tensors(export(run, tmp_path / "adapter", "--adapter", "--dtype", "bf16"))
    assert "from its base in model.rope_theta. " in caplog.text
    kept = adapter.pop(f"base_model.model.model.layers.1.{bias}")
    assert kept.equal(read_tensors(base)[f"model.layers.1.{bias}"])
    assert {tensor.dtype for tensor in adapter.values()} == {torch.bfloat16}


def test_the_warning_names_adapter_base_only_if_that_is_written(tmp_path, one_rank, caplog):
    base, run = tmp_path / "base", tmp_path / "run"
    save_model(base, "qwen3")
    overrides = ("finetune.name=lora", "train.steps=1", "model.rope_theta=777")
    one_rank.train(pretrained_config(run, base, *overrides))
    for name, has_base in (("with", True), ("without", False)):
        caplog.clear()
        adapter = export(run, tmp_path / name, "--adapter")
        assert "from its base in model.rope_theta. " in caplog.text
        assert (adapter / "adapter_base").exists() == ("in adapter_base" in caplog.text) == has_base
        for file in base.glob("*.safetensors"):
            file.unlink()


def test_adapters_on_adapters_are_merged_into_a_base_that_has_moved(tmp_path, one_rank, caplog):
    base, first, second = tmp_path / "base", tmp_path / "first", tmp_path / "second"
    save_model(base, "qwen3")
    lora = ("finetune.name=lora", "train.steps=1")
    one_rank.train(pretrained_config(first, base, *lora))
    later = (f"checkpoint.init_from={first}", "model.rope_theta=777")
    one_rank.train(small_config(second, *lora, *later))
    export(second, tmp_path / "adapter", "--adapter")
    assert "from its base in model.rope_theta. " in caplog.text
    before = read_tensors(export(second, tmp_path / "before"))
    moved = base.rename(tmp_path / "moved")
    after = read_tensors(export(second, tmp_path / "after", "--base", str(moved)))
    assert_same_tensors(after, before)
