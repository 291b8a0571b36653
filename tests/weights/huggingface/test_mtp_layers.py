"""Layers of multi-token prediction, in and out of Hugging Face's format."""

import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

from launcher.errors import UserError
from tests.support.configs import metrics, small_config
from tests.weights.huggingface.models import (
    assert_same_tensors,
    edit_config,
    load_model,
    read_tensors,
    save_model,
)
from tests.weights.huggingface.published import LAST_LAYER_FULL, config_of, read_all, save_with_mtp
from tests.weights.huggingface.runs import batches_of, export, pretrained_config, samples_of

WITH_MTP = "model.mtp.num_layers=1"


@torch.no_grad()
def mtp_loss_in_transformers(folder, samples):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # It finds the layer by the number that it has in the published models, and counts none in Qwen.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\.", r"^mtp"]
    if "qwen" in model.config.model_type:
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    ahead, total, count = MtpModel.from_pretrained(model), 0.0, 0
    for sample in samples:
        ids, labels = sample["input_ids"], sample["labels"][0, 1:]
        hidden = model.model(ids).last_hidden_state[:, :-1]
        positions = torch.arange(ids.shape[1] - 1)[None]
        logits = model.lm_head(ahead.forward_layer(0, hidden, positions, None, ids[:, 1:]))
        total += torch.nn.functional.cross_entropy(logits[0], labels, reduction="sum").item()
        count += (labels != -100).sum().item()
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("deepseek_v3", "parallel.pipeline=2"),
        ("glm4_moe", "parallel.nproc=1"),
        ("qwen3_next", "parallel.tensor=2"),
        ("qwen3_5_moe", "parallel.nproc=1"),
    ],
)
def test_import_and_export_give_the_loss_of_transformers_mtp_model(
    tmp_path, train, variant, layout
):
    base, run = tmp_path / "base", tmp_path / "run"
    added = save_with_mtp(base, variant)
    overrides = (WITH_MTP, "train.steps=2", "optimizer.lr=1e-2", "checkpoint.every=1")
    config = pretrained_config(run, base, *overrides, "checkpoint.keep=null", layout)
    assert "has no mtp" not in str(train(config)["warnings"])
    folder = export(run / "checkpoints/step_1", tmp_path / "out")
    expected = [
        mtp_loss_in_transformers(weights, samples_of(step))
        for weights, step in zip((base, folder), batches_of(config), strict=True)
    ]
    ours = [row["mtp_loss"] for row in metrics(run) if "mtp_loss" in row]
    assert ours == pytest.approx(expected, abs=1e-4)

    exported = read_tensors(folder)
    assert exported.keys() == read_tensors(base).keys()
    assert not any(exported[name].equal(added[name]) for name in added if "norm" in name)
    if "qwen" not in variant:
        assert exported["model.layers.2.shared_head.head.weight"].equal(exported["lm_head.weight"])


@pytest.mark.slow
def test_an_unused_layer_is_carried_and_only_counted_if_it_is(tmp_path, one_rank):
    base, run = tmp_path / "base", tmp_path / "run"
    added = save_with_mtp(base, "glm4_moe")
    one_rank.train(pretrained_config(run, base, "train.steps=1", "optimizer.lr=1e-2"))
    exported = read_tensors(export(run, tmp_path / "out"))
    assert_same_tensors({name: exported[name] for name in added}, added)
    assert config_of(tmp_path / "out")["num_nextn_predict_layers"] == 1

    one_rank.train(pretrained_config(tmp_path / "grown", base, "model.vocab_size=104"))
    grown = read_tensors(export(tmp_path / "grown", tmp_path / "grown_out"))
    assert grown["model.layers.2.embed_tokens.weight"].equal(grown["model.embed_tokens.weight"])

    for file in base.glob("*.safetensors"):
        file.unlink()
    assert load_model(export(run, tmp_path / "alone")).config.num_mtp_layers == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "finetune", "held"),
    [("deepseek_v3", "sft", 2), ("qwen3_next", "lora", 1), ("qwen3", "sft", 0)],
)
def test_new_layers_start_from_the_seed_and_are_exported_where_they_have_names(
    tmp_path, one_rank, caplog, variant, finetune, held
):
    base, run = tmp_path / "base", tmp_path / "run"
    save_model(base, variant, **(LAST_LAYER_FULL if variant == "qwen3_next" else {}))
    overrides = ("model.mtp.num_layers=2", "train.steps=1", f"finetune.name={finetune}")
    summary = one_rank.train(pretrained_config(run, base, *overrides))
    assert "has no mtp.layers.0" in str(summary["warnings"])
    assert ("LoRA leaves untrained" in str(summary["warnings"])) == (finetune == "lora")
    exported = read_tensors(folder := export(run, tmp_path / "out"))
    assert sum(name.endswith(("eh_proj.weight", "fc.weight")) for name in exported) == held
    assert config_of(folder).get("num_nextn_predict_layers", 0) == held
    assert ("left out" in caplog.text) == (held < 2)
    again = pretrained_config(tmp_path / "again", folder, f"model.mtp.num_layers={held}")
    assert "has no mtp" not in str(one_rank.train(again)["warnings"])
    if finetune == "lora":
        adapter = read_tensors(export(run, tmp_path / "adapter", "--adapter"))
        assert not any("mtp" in name for name in adapter)
        assert "adapters of model.mtp" in caplog.text


@pytest.mark.slow
def test_layers_can_be_added_to_a_run_and_left_out_again(tmp_path, one_rank):
    one_rank.train(small_config(tmp_path / "0", "train.steps=1"))
    for run, layers in ((1, 1), (2, 0)):
        overrides = (f"checkpoint.init_from={tmp_path / str(run - 1)}", "train.steps=1")
        config = small_config(tmp_path / str(run), *overrides, f"model.mtp.num_layers={layers}")
        assert ("has no mtp" in str(one_rank.train(config)["warnings"])) == bool(layers)


def test_an_ordinary_layer_beyond_the_count_does_not_pass_for_one(tmp_path):
    save_model(tmp_path, "glm4_moe", num_hidden_layers=3)
    edit_config(tmp_path, num_hidden_layers=2)
    with pytest.raises(UserError, match=r"no place for: model\.layers\.2\."):
        read_all(tmp_path)
