"""An adapter that PEFT made is evaluated, answers, and trains further, all as in PEFT."""

import json
import shutil

import pytest
import torch

from launcher.cli import generate
from launcher.cli.eval import huggingface_evaluation_config
from launcher.data.storage.cache import Cache
from launcher.errors import UserError
from launcher.planning.plan import weights_origin
from launcher.train.start.inputs import fetch_weights
from launcher.weights.origin import Origin
from launcher.weights.reference import reference_config, weights_digest
from tests.support import probes
from tests.support.configs import losses, small_config
from tests.support.hub import MODEL, serving
from tests.weights.huggingface.models import load_model, logits_of, sample_ids, save_model
from tests.weights.huggingface.runs import (
    NO_UPDATE,
    batches_of,
    export,
    plain_adamw_losses,
    pretrained_config,
)

ADAMW = ("optimizer.lr=0.02", "optimizer.eps=1e-5")
ALL = {"target_modules": "all-linear"}
ON_TRANSFORMERS = "model.implementation=transformers"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def make_adapter(folder, variant, **settings):
    """Saves a base and an adapter whose B is not zero. Gives their folders."""
    pytest.importorskip("peft")
    from peft import LoraConfig, get_peft_model

    base, adapter = folder / "base", folder / "adapter"
    save_model(base, variant, **({"router_aux_loss_coef": 0.0} if "moe" in variant else {}))
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 7} | settings)
    model = get_peft_model(load_model(base), config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(adapter)
    return base, adapter


def in_peft(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_model(base), adapter, is_trainable=True)


def continuing(run_dir, base, adapter, *overrides):
    lora = ("finetune.name=lora", f"finetune.lora.adapter={adapter}")
    return pretrained_config(run_dir, base, *lora, *ADAMW, *overrides)


def with_settings(adapter, folder, **changes):
    file = shutil.copytree(adapter, folder) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("usual"), "llama_biases", **ALL)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variant", "settings", "layout"),
    [
        ("llama_biases", ALL, "parallel.tensor=2"),
        ("qwen3", {"target_modules": ["q_proj", "v_proj", "up_proj"]}, ""),
        ("qwen3", ALL | {"use_rslora": True}, "parallel.tensor=2 parallel.sequence=true"),
        ("qwen3", ALL | {"exclude_modules": r".*\.0\..*"}, "parallel.pipeline=2"),
        ("qwen3", ALL | {"rank_pattern": {"k_proj": 6}, "alpha_pattern": {"k_proj": 14}}, ""),
        ("llama_biases", {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}, ""),
        ("llama_biases", {"target_modules": ["q_proj", "v_proj"]}, ON_TRANSFORMERS),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}, ""),
        ("qwen3_next", {"target_modules": ["q_proj", "v_proj", "in_proj_ba"]}, "parallel.tensor=2"),
        ("qwen2_moe", {"target_modules": ["shared_expert.up_proj", "q_proj"]}, ""),
        (
            "qwen3_moe",
            {"target_modules": ["v_proj"], "target_parameters": EXPERTS},
            "parallel.expert=2",
        ),
    ],
)
@pytest.mark.slow_after(1)
def test_three_steps_and_both_exports_equal_pefts(tmp_path, train, variant, settings, layout):
    base, adapter = make_adapter(tmp_path, variant, **settings)
    train(continuing(tmp_path / "run", base, adapter, *layout.split()))
    theirs, alone = in_peft(base, adapter), continuing(None, base, adapter)
    before = logits_of(theirs, sample_ids())
    expected = plain_adamw_losses(theirs, alone, batches_of(alone))
    assert losses(tmp_path / "run") == pytest.approx(expected, abs=1e-4)

    after = logits_of(theirs, sample_ids())
    assert (after - before).abs().max() > 0.05
    exported = in_peft(base, export(tmp_path / "run", tmp_path / "again", "--adapter"))
    for ours in exported, load_model(export(tmp_path / "run", tmp_path / "merged")):
        torch.testing.assert_close(logits_of(ours, sample_ids()), after, rtol=0, atol=1e-3)
    if "moe" not in variant:
        assert exported.state_dict().keys() == theirs.state_dict().keys()


@pytest.mark.engine
@pytest.mark.slow
def test_new_adapters_on_some_parts_train_as_pefts(tmp_path, train, usual):
    keys = ("separate_parts=true", "skipped_parts=[k_proj,gate_proj]", "rank=3")
    given = ("finetune.name=lora", *ADAMW, *(f"finetune.lora.{key}" for key in keys))
    base, start, run = usual[0], tmp_path / "start", tmp_path / "run"
    train(pretrained_config(start, base, *given, *NO_UPDATE))
    train(pretrained_config(run, base, *given, "parallel.tensor=2"))
    theirs = in_peft(base, export(start, tmp_path / "first", "--adapter"))
    adapted = {"q_proj", "v_proj", "o_proj", "up_proj", "down_proj"}
    assert theirs.peft_config["default"].target_modules == adapted
    alone = pretrained_config(None, base, *given)
    expected = plain_adamw_losses(theirs, alone, batches_of(alone))
    assert losses(run) == pytest.approx(expected, abs=1e-4)
    merged, ids = load_model(export(run, tmp_path / "merged")), sample_ids()
    torch.testing.assert_close(logits_of(merged, ids), logits_of(theirs, ids), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("skipped_parts=[k_proj]", "it needs finetune.lora.separate_parts=true"),
        ("separate_parts=true skipped_parts=[gate_proj,up_proj]", "leave linear_fc1 out"),
        ("separate_parts=true skipped_parts=[k_proj] targets=[linear_fc1]", "not a separate part"),
    ],
)
def test_skipped_parts_take_effect_or_are_refused(usual, keys, words):
    given = (f"finetune.lora.{key}" for key in keys.split())
    with pytest.raises(UserError, match=words):
        pretrained_config(None, usual[0], "finetune.name=lora", *given)


@pytest.mark.engine
@pytest.mark.slow
def test_a_run_resumes_without_the_adapter(tmp_path, train, usual):
    base, adapter = usual[0], shutil.copytree(usual[1], tmp_path / "adapter")
    train(continuing(tmp_path / "whole", base, adapter))
    stopped = continuing(tmp_path / "run", base, adapter, "train.stop_after_steps=1")
    train(stopped)
    shutil.rmtree(adapter)
    values = stopped.model_dump(mode="json")
    values["train"]["stop_after_steps"] = None
    train(type(stopped)(**values))
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], [ON_TRANSFORMERS]])
def test_eval_takes_an_adapter_and_finds_its_base(tmp_path, one_rank, usual, overrides):
    from launcher.weights.huggingface.loading import load_in_transformers
    from launcher.weights.source import FirstWeights

    (tmp_path / "text.txt").write_text("Some words.\n" * 20)
    given = [f"dataset.path={tmp_path / 'text.txt'}", *overrides]
    config = huggingface_evaluation_config(str(usual[1]), given, "raw")
    if overrides:
        weights = FirstWeights(Origin.of(config)).read
        model = load_in_transformers(config.model, weights, ({}, {}), torch.float32)
        found = logits_of(model, sample_ids())
    else:
        found = one_rank.call(probes.logits, config, sample_ids())[0]
    torch.testing.assert_close(found, logits_of(in_peft(*usual), sample_ids()), rtol=0, atol=1e-4)


@pytest.mark.engine
@pytest.mark.slow
def test_new_adapters_on_a_merged_one_export_with_it(tmp_path, train, usual):
    base, adapter = usual[0], shutil.copytree(usual[1], tmp_path / "adapter")
    run, ids = tmp_path / "run", sample_ids()
    train(
        pretrained_config(run, base, "finetune.name=lora", f"model.adapter={adapter}", *NO_UPDATE)
    )
    with pytest.raises(UserError, match="the run itself needs this folder"):
        export(run, adapter, "--overwrite")
    new = export(run, tmp_path / "new", "--adapter")
    expected = logits_of(in_peft(base, adapter), ids)
    for ours in in_peft(new / "adapter_base", new), load_model(export(run, tmp_path / "merged")):
        torch.testing.assert_close(logits_of(ours, ids), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_generate_answers_as_peft_does_beside_a_base_that_moved(tmp_path, usual, capsys):
    from transformers import AutoTokenizer

    base = usual[0]
    adapter = with_settings(usual[1], tmp_path / "adapter", base_model_name_or_path="/gone")
    flags = [str(adapter), "--prompt", "Once", "--plain", "--max-new-tokens", "8", "--json"]
    with pytest.raises(UserError, match="/gone: no such folder"):
        generate.main(flags)
    assert generate.main([*flags, "--compare", "--base", str(base)]) == 0
    found, tokenizer = json.loads(capsys.readouterr().out), AutoTokenizer.from_pretrained(base)
    ids = tokenizer("Once", return_tensors="pt").input_ids
    for key, model in ("answer", in_peft(*usual)), ("base_answer", load_model(base)):
        new = model.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert found[key] == tokenizer.decode(new, skip_special_tokens=True)
    assert found["answer"] != found["base_answer"]


def test_an_adapter_on_the_hub_gives_the_base_and_the_keys(tmp_path, usual, monkeypatch):
    changes = {"lora_dropout": 0.1, "use_rslora": True}
    with serving(with_settings(usual[1], tmp_path / "served", **changes), tmp_path / "home") as hub:
        hub.use_in_this_process(monkeypatch)
        given = ("model.name=hf", "finetune.name=lora", f"finetune.lora.adapter={MODEL}")
        config = small_config(None, *given)
        fetch_weights(Origin.of(config))
        assert small_config(None, *given, "finetune.lora.dropout=0").finetune.lora.dropout == 0
        evaluated = huggingface_evaluation_config(MODEL, ["dataset=demo"], "raw").model
    lora = config.finetune.lora
    assert (lora.rank, lora.alpha, lora.dropout) == (3, pytest.approx(7 * 3**0.5), 0.1)
    assert config.model.path == evaluated.path == str(usual[0])
    assert evaluated.adapter == MODEL
    assert weights_origin(config) == f"{usual[0]}, with the adapter {MODEL}"


@pytest.mark.parametrize(
    ("changes", "override", "words"),
    [
        ({"use_dora": True}, "", "use_dora=True is not plain LoRA"),
        ({"init_lora_weights": "pissa"}, "", "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "", "peft_type='IA3'"),
        ({"alpha_pattern": {"k_proj": 1}}, "", "alpha_pattern, all layers must have one scale"),
        ({"bias": "all"}, "", "bias='all'"),
        ({"r": 4}, "", r"is \[3, \d+\], not \[4, \d+\]"),
        ({"r": "many"}, "", "its r is 'many'"),
        ({}, "finetune.lora.rank=4", "finetune.lora.rank: the adapter has 3"),
        ({}, "finetune.lora.targets=[linear_qkv]", "finetune.lora.targets: the adapter has"),
    ],
)
def test_what_would_train_otherwise_is_refused_by_name(tmp_path, usual, changes, override, words):
    adapter = with_settings(usual[1], tmp_path / "adapter", **changes)
    with pytest.raises(UserError, match=words):
        fetch_weights(Origin.of(continuing(None, usual[0], adapter, *override.split())))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_modules": ["lm_head"]}, "lm_head.weight, which gets no adapter here"),
        ({"target_modules": ["embed_tokens"]}, "no place for .*lora_embedding_A"),
        (ALL | {"modules_to_save": ["input_layernorm"]}, "modules_to_save lacks"),
    ],
)
def test_tensors_that_a_run_cannot_train_are_refused(tmp_path, settings, words):
    folders = make_adapter(tmp_path, "llama_biases", **settings)
    with pytest.raises(UserError, match=words):
        fetch_weights(Origin.of(continuing(None, *folders)))


def test_dpo_compares_with_the_adapter_unless_a_reference_is_named(tmp_path, usual):
    def digest(*overrides):
        config = pretrained_config(None, usual[0], "finetune.name=dpo_lora", *overrides)
        return weights_digest(Origin.of(reference_config(config)), Cache(str(tmp_path)))

    adapter, named = (f"finetune.{key}" for key in ("lora.adapter", "preference.reference"))
    assert digest(f"{adapter}={usual[1]}") != digest()
    assert digest(f"{adapter}={usual[1]}", f"{named}={usual[0]}") == digest()
