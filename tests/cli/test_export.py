import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from launcher.errors import UserError
from launcher.store.manifest import find_checkpoint, write_manifest
from tests.support import probes
from tests.support.configs import small_config
from tests.weights.huggingface.models import (
    TEMPLATE,
    assert_same_tensors,
    edit_config,
    load_model,
    logits_of,
    read_tensors,
    sample_ids,
    save_model,
)
from tests.weights.huggingface.runs import export, pretrained_config

CLASSIC = "model.normalization=layernorm model.position_embedding=learned model.bias=true"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, one_rank):
    """A bf16 model and a fine-tune whose steps bf16 could hardly show."""
    folder = tmp_path_factory.mktemp("tuned")
    save_model(folder / "base", "llama3", torch.bfloat16)
    edit_config(folder / "base", task_specific_params={"a": 1}, auto_map={"AutoModel": "own.Model"})
    GenerationConfig(do_sample=True, top_p=0.7, eos_token_id=0).save_pretrained(folder / "base")
    one_rank.train(pretrained_config(folder / "run", folder / "base", "optimizer.lr=1e-5"))
    return folder


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ("model.name=tiny", "llama"),
        ("model.qkv_bias=true model.num_query_groups=2 model.tie_embeddings=false", "qwen2"),
        ("model.qk_norm=true model.moe.num_experts=4 model.rope_scaling.factor=4", "qwen3_moe"),
        (f"{CLASSIC} model.activation=gelu model.tie_embeddings=false", "gpt2"),
    ],
)
@pytest.mark.slow_after(1)
def test_a_model_trained_from_scratch_gives_the_same_logits_and_tokens(
    tmp_path, one_rank, caplog, shape, family
):
    shape = ("model.init_std=0.2", "train.steps=2", *shape.split())
    one_rank.train(small_config(tmp_path / "run", *shape))
    model, ids = load_model(export(tmp_path / "run", tmp_path / "out")), sample_ids(264)
    assert model.config.model_type == family
    trained = small_config(None, f"checkpoint.init_from={tmp_path / 'run'}")
    (ours,) = one_rank.call(probes.logits, trained, ids)
    torch.testing.assert_close(logits_of(model, ids), ours, rtol=0, atol=1e-4)

    text = "Cafe\u0301 中文 12\n"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    # transformers gives every qwen2 model Qwen's own normaliser.
    assert ("PreTrainedTokenizerFast" in caplog.text) == (family == "qwen2")
    if family == "qwen2":
        tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert tokenizer.encode(text) == list(text.encode())
    assert len(tokenizer) == 264
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 256
    (imported,) = one_rank.call(
        probes.logits, pretrained_config(None, tmp_path / "out", "dataset.seq_length=32"), ids
    )
    assert torch.equal(imported, ours)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.both_releases
def test_exported_ema_weights_follow_the_recurrence_over_raw_ones(tmp_path, two_ranks):
    save_model(tmp_path / "base", "qwen2")
    overrides = (
        "optimizer.name=fused_ema_adamw optimizer.lr=0.01 optimizer.ema_decay=0.3 train.steps=4 "
        "checkpoint.every=1 checkpoint.keep=null parallel.nproc=2 "
        "parallel.distributed_optimizer=true"
    )
    run = tmp_path / "run"
    two_ranks.train(pretrained_config(run, tmp_path / "base", *overrides.split()))
    average = read_tensors(tmp_path / "base")
    for step in range(1, 5):
        raw = read_tensors(export(run / f"checkpoints/step_{step}", tmp_path / f"raw{step}"))
        decay = min(0.3, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * raw[name] for name in raw}
    exported = read_tensors(export(run, tmp_path / "ema", "--weights", "ema"))
    torch.testing.assert_close(exported, average, rtol=0, atol=1e-6)
    assert all((exported[name] - raw[name]).abs().max() > 1e-4 for name in raw)


def test_a_small_fine_tune_is_rounded_only_on_request(tmp_path, tuned):
    exact = read_tensors(export(tuned / "run", tmp_path / "auto"))
    base = read_tensors(tuned / "base")
    for name, tensor in exact.items():
        assert tensor.dtype == torch.float32
        assert (tensor != base[name]).float().mean() > 0.9
    rounded = read_tensors(export(tuned / "run", tmp_path / "half", "--dtype", "bf16"))
    for name, tensor in exact.items():
        # One of the two bf16 numbers around it.
        assert rounded[name].dtype == torch.bfloat16
        assert ((rounded[name].float() - tensor).abs() < tensor.abs() * 2**-7).all()
    for folder, dtype in (("auto", "float32"), ("half", "bfloat16")):
        assert json.loads((tmp_path / folder / "config.json").read_text())["dtype"] == dtype


def test_settings_and_template_carry_over_and_generation_stops_after_a_turn(tmp_path, tuned):
    model = load_model(export(tuned / "run", tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template == TEMPLATE
    assert model.config.task_specific_params == {"a": 1}
    assert not hasattr(model.config, "auto_map")
    assert model.generation_config.top_p == 0.7
    assert tokenizer.decode(model.generation_config.eos_token_id) == "<end><stop>"


def test_a_full_fine_tune_outlives_its_base_and_lora_can_be_told_where_it_went(
    tmp_path, one_rank, caplog
):
    save_model(tmp_path / "base", "qwen3")
    before = {}
    for name in ("sft", "lora"):
        one_rank.train(
            pretrained_config(tmp_path / name, tmp_path / "base", f"finetune.name={name}")
        )
        before[name] = read_tensors(export(tmp_path / name, tmp_path / f"{name}_before"))
    (tmp_path / "base").rename(tmp_path / "moved")
    assert_same_tensors(read_tensors(export(tmp_path / "sft", tmp_path / "a")), before["sft"])
    assert "--base" in caplog.text
    with pytest.raises(UserError, match=r"(?s)model\.path.*--base"):
        export(tmp_path / "lora", tmp_path / "b")
    assert not (tmp_path / "b").exists()
    export(tmp_path / "lora", tmp_path / "b", "--base", str(tmp_path / "moved"))
    assert_same_tensors(read_tensors(tmp_path / "b"), before["lora"])


def test_adapters_are_not_merged_into_another_base(tmp_path, one_rank):
    base = save_model(tmp_path / "base", "qwen3")
    one_rank.train(pretrained_config(tmp_path / "run", tmp_path / "base", "finetune.name=lora"))
    base.model.norm.weight.data[0] += 1
    base.save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="final_layernorm"):
        export(tmp_path / "run", tmp_path / "out", "--base", str(tmp_path / "other"))
    assert not (tmp_path / "out").exists()


def test_a_users_layer_spec_exports_only_on_their_word(tmp_path, tuned):
    shutil.copytree(tuned / "run", tmp_path / "run")
    checkpoint, manifest = find_checkpoint(tmp_path / "run")
    manifest.config["model"]["spec"] = "mine:layers"
    write_manifest(checkpoint, manifest)
    with pytest.raises(UserError, match=r"model\.spec"):
        export(checkpoint, tmp_path / "out")
    load_model(export(checkpoint, tmp_path / "out", "--ignore-spec"))
    manifest.shapes["model/decoder.layers.0.gate"] = [1]
    write_manifest(checkpoint, manifest)
    with pytest.raises(UserError, match=r"decoder\.layers\.0\.gate"):
        export(checkpoint, tmp_path / "again", "--ignore-spec")


def test_a_checkpoint_exports_away_from_its_run(tmp_path, tuned):
    shutil.copytree(tuned / "run/checkpoints/step_3", tmp_path / "a/b/copy")
    export(tmp_path / "a/b/copy", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_a_folder_in_use_is_replaced_only_on_request(tmp_path, tuned):
    export(tuned / "run", tmp_path, "--shard-gb", "2e-5")
    with pytest.raises(UserError, match="--overwrite"):
        export(tuned / "run", tmp_path)
    export(tuned / "run", tmp_path, "--overwrite")
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    for needed in ("base", "run/tokenizer", "run/checkpoints/step_3"):
        with pytest.raises(UserError, match="needs this folder"):
            export(tuned / "run", tuned / needed, "--overwrite")


@pytest.mark.parametrize(
    ("override", "flags", "named"),
    [
        ("model.rope_fraction=0.5 model.bias=true", [], "model.rope_fraction"),
        ("megatron.softmax_scale=0.1", [], "megatron.softmax_scale"),
        (
            "model.moe.num_experts=4 model.qk_norm=true megatron.moe_expert_capacity_factor=0.5",
            [],
            "megatron.moe_expert_capacity_factor",
        ),
        ("model.name=tiny", ["--weights", "ema"], "fused_ema_adamw"),
        ("model.name=tiny", ["--adapter"], "finetune=lora"),
        ("finetune.name=lora dataset.seq_length=128", ["--adapter"], "random"),
    ],
)
@pytest.mark.slow_after(2)
def test_what_would_not_load_as_trained_is_refused(tmp_path, one_rank, override, flags, named):
    one_rank.train(small_config(tmp_path / "run", "train.steps=1", *override.split()))
    with pytest.raises(UserError, match=named):
        export(tmp_path / "run", tmp_path / "out", *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_command_gives_a_short_error_for_a_missing_run(tmp_path):
    command = [sys.executable, "-m", "launcher", "export", tmp_path / "gone", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "no such folder" in result.stderr and "Traceback" not in result.stderr
