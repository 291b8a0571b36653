import json

import pytest
import torch

from launcher.errors import UserError
from launcher.families.config_json import shape_from_config
from tests.support import probes
from tests.support.configs import small_config
from tests.weights.huggingface.models import load_model, logits_of, read_tensors, sample_ids
from tests.weights.huggingface.published import (
    MULTIMODAL_ROPE,
    PROCESSOR,
    add_mtp_layer,
    config_of,
    load_wrapper,
    read_all,
    rewrite,
    save_wrapper,
)
from tests.weights.huggingface.runs import export, pretrained_config


def trained_logits(one_rank, run):
    config = small_config(None, f"checkpoint.init_from={run}")
    return one_rank.call(probes.logits, config, sample_ids())[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "has_older_names"),
    [("gemma3", True), ("gemma3", False), ("qwen3_5", False), ("qwen3_5_moe", False)],
)
def test_the_language_model_trains_and_the_rest_is_carried(
    tmp_path, one_rank, caplog, model_type, has_older_names
):
    base, run, ids = tmp_path / "base", tmp_path / "run", sample_ids()
    original = save_wrapper(base, model_type, has_older_names)
    if model_type != "gemma3":
        add_mtp_layer(base)
    config = pretrained_config(run, base, "optimizer.lr=1e-2")
    (imported,) = one_rank.call(probes.logits, config, ids)
    torch.testing.assert_close(imported, logits_of(original, ids), rtol=0, atol=1e-4)
    one_rank.train(config)
    with caplog.at_level("INFO", "launcher"):
        folder = export(run, tmp_path / "out")
    assert "untrained: the vision tower" in caplog.text

    before, after = read_tensors(base), read_tensors(folder)
    assert before.keys() == after.keys()
    for name in before:
        assert before[name].equal(after[name]) != ("language_model" in name or "lm_head" in name)
    exported = load_wrapper(folder)
    assert type(exported) is type(original)
    assert exported.config.vision_config == load_wrapper(base).config.vision_config
    assert json.loads((folder / "preprocessor_config.json").read_text()) == PROCESSOR
    ours = trained_logits(one_rank, run)
    for model in (exported, load_model(folder)):
        torch.testing.assert_close(logits_of(model, ids), ours, rtol=0, atol=1e-4)
    if model_type != "gemma3":
        assert exported.config.text_config.rope_parameters.items() >= MULTIMODAL_ROPE.items()
        assert exported.config.text_config.mtp_num_hidden_layers == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "is_as_published", "type_alone"),
    [
        ("qwen3_vl", False, "qwen3"),
        ("qwen3_vl_moe", True, "qwen3_moe"),
        ("qwen3_vl_moe", False, "qwen3_moe"),
        ("mistral3", True, "mistral"),
        ("mistral3/ministral3", True, "ministral3"),
        ("gemma4", False, "gemma4_text"),
        ("kimi_k25", True, "deepseek_v3"),
    ],
)
def test_a_language_model_is_exported_with_its_wrapper_or_alone(
    tmp_path, one_rank, model_type, is_as_published, type_alone
):
    base, run, ids = tmp_path / "base", tmp_path / "run", sample_ids()
    original = save_wrapper(base, model_type, is_as_published)
    config = pretrained_config(run, base, "optimizer.lr=1e-2")
    (imported,) = one_rank.call(probes.logits, config, ids)
    torch.testing.assert_close(imported, logits_of(original, ids), rtol=0, atol=1e-4)
    one_rank.train(config)
    wrapped, ours = export(run, tmp_path / "wrapped"), trained_logits(one_rank, run)
    before, after = read_tensors(base), read_tensors(wrapped)
    assert {name: each.shape for name, each in before.items()} == {
        name: each.shape for name, each in after.items()
    }
    torch.testing.assert_close(logits_of(load_wrapper(wrapped), ids), ours, rtol=0, atol=1e-4)

    base.rename(tmp_path / "moved")
    alone = load_model(export(run, tmp_path / "alone"))
    assert alone.config.model_type == type_alone
    torch.testing.assert_close(logits_of(alone, ids), ours, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_later_run_carries_too_and_without_the_base_the_export_is_text_alone(
    tmp_path, one_rank, caplog
):
    base, first, second = tmp_path / "base", tmp_path / "first", tmp_path / "second"
    save_wrapper(base, "qwen3_5_moe")
    add_mtp_layer(base)
    names = read_tensors(base).keys()
    (base / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    one_rank.train(pretrained_config(first, base, "train.steps=1"))
    one_rank.train(small_config(second, f"checkpoint.init_from={first}", "train.steps=1"))
    assert read_tensors(export(second, tmp_path / "carried")).keys() == names
    assert load_wrapper(tmp_path / "carried").generation_config.eos_token_id == [0, 1]
    with pytest.raises(UserError, match="needs this folder"):
        export(second, base, "--overwrite")

    moved = base.rename(tmp_path / "moved")
    alone = export(second, tmp_path / "alone")
    assert "vision tower or layers of multi-token prediction" in caplog.text
    config = config_of(alone)
    assert (config["model_type"], config["mtp_num_hidden_layers"]) == ("qwen3_5_moe_text", 0)
    expected = logits_of(load_wrapper(tmp_path / "carried"), sample_ids())
    torch.testing.assert_close(logits_of(load_model(alone), sample_ids()), expected)
    assert read_tensors(export(second, tmp_path / "found", "--base", str(moved))).keys() == names
    with pytest.raises(UserError, match=r"--base: .*no such folder"):
        export(second, tmp_path / "found", "--overwrite", "--base", str(tmp_path / "mistyped"))


def test_gemma_4s_unused_keys_and_values_are_passed_over(tmp_path):
    """Its last two layers share those of the first two."""
    save_wrapper(tmp_path, "gemma4")
    before = read_all(tmp_path)
    name = "model.language_model.layers.{}.self_attn.v_norm.weight"
    rewrite(tmp_path, lambda tensors: tensors | {name.format(2): torch.ones(2)})
    assert read_all(tmp_path).keys() == before.keys()
    rewrite(tmp_path, lambda tensors: tensors | {name.format(1): torch.ones(2)})
    with pytest.raises(UserError, match=r"no place for: .*layers\.1\."):
        read_all(tmp_path)


def test_only_the_declared_tensors_are_carried(tmp_path):
    save_wrapper(tmp_path, "gemma3")
    rewrite(tmp_path, lambda tensors: tensors | {"model.audio_tower.weight": torch.ones(2)})
    with pytest.raises(UserError, match=r"no place for: model\.audio_tower\.weight$"):
        read_all(tmp_path)


@pytest.mark.parametrize(
    ("outer", "inner", "is_tied"), [(True, None, True), (None, True, True), (False, True, False)]
)
def test_the_head_is_tied_at_either_level(outer, inner, is_tied):
    outer, inner = (
        {} if each is None else {"tie_word_embeddings": each} for each in (outer, inner)
    )
    shape = shape_from_config({"model_type": "qwen3_5", "text_config": inner, **outer})
    assert shape["tie_embeddings"] is is_tied


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text_config": None}, "text_config"),
        ({"text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ({"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ({"architectures": ["Gemma3ForSequenceClassification"]}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_wrapper_that_we_cannot_honour_is_refused_by_name(fields, named):
    with pytest.raises(UserError, match=named):
        shape_from_config({"model_type": "gemma3", "text_config": {}} | fields)
