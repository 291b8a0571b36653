"""Every adapter that is exported gives the run's logits in PEFT, and is read back beside its base.

WHOLE_MATRIX=1 tries every family with every set of targets.
"""

import json
import os
import shutil
import warnings
from itertools import combinations

import pytest
import torch

from launcher.data.storage.cache import Cache
from launcher.errors import UserError
from launcher.weights.huggingface.entries import model_files
from launcher.weights.origin import Origin
from launcher.weights.reference import weights_digest
from tests.support import probes
from tests.support.configs import small_config
from tests.support.hub import MODEL, serving
from tests.weights.huggingface.models import (
    VARIANTS,
    load_model,
    logits_of,
    sample_ids,
    save_model,
)
from tests.weights.huggingface.published import WRAPPERS, config_of, load_wrapper, save_wrapper
from tests.weights.huggingface.runs import export, pretrained_config

pytestmark = pytest.mark.slow

LORA = ("finetune.name=lora", "train.steps=1", "train.global_batch_size=2", "optimizer.lr=3e-2")
TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
ONE_OF_EACH_FAMILY = {family: variant for variant, (family, _) in VARIANTS.items()}.values()
ONLY_MULTIMODAL = ("qwen3_vl", "qwen3_vl_moe", "mistral3", "mistral3/ministral3", "kimi_k25")
CASES = [
    ("qwen3_moe", "linear_fc1"),
    ("mixtral", "linear_qkv,linear_fc1"),
    ("deepseek_v3", "linear_fc1"),
    ("qwen2_moe", "linear_fc2"),
    ("gpt_oss", "linear_fc1,linear_fc2"),
    ("qwen3_5_moe", "linear_qkv,linear_fc1"),
    ("qwen3_5", "linear_proj"),
    ("gpt2", "linear_qkv,linear_proj"),
    ("smollm3", "linear_qkv,linear_fc1"),
    ("olmo3", "linear_qkv,linear_proj,linear_fc2"),
    ("hy_v3", "linear_qkv,linear_fc1"),
    ("minimax_m2", "linear_qkv,linear_fc1"),
    ("glm4_moe_lite", "linear_qkv,linear_fc1"),
    ("qwen3_vl_moe", "linear_qkv,linear_fc1"),
    ("kimi_k25", "linear_qkv,linear_fc1"),
    ("gemma4", "linear_qkv,linear_fc1"),
    ("gemma4_experts", "linear_qkv,linear_fc1"),
    ("glm_moe_dsa", "linear_qkv,linear_fc1"),
]
if os.environ.get("WHOLE_MATRIX"):
    SETS = [",".join(each) for size in range(1, 5) for each in combinations(TARGETS, size)]
    CASES = [(variant, each) for variant in (*ONE_OF_EACH_FAMILY, *WRAPPERS) for each in SETS]


def our_logits(ranks, *overrides):
    return ranks.call(probes.logits, small_config(None, *overrides), sample_ids())[0]


def logits_in_peft(adapter, base=None):
    """`base` is for a model that AutoModelForCausalLM does not load."""
    from peft import AutoPeftModelForCausalLM, PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        if base is not None:
            return logits_of(PeftModel.from_pretrained(load_wrapper(base), adapter), sample_ids())
        return logits_of(AutoPeftModelForCausalLM.from_pretrained(adapter), sample_ids())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def put_beside(adapter, base):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(adapter / name, base)


@pytest.mark.parametrize(("variant", "targets"), CASES)
def test_any_targets_with_dropout(tmp_path, one_rank, variant, targets):
    base, run = tmp_path / "base", tmp_path / "run"
    original = (save_wrapper if variant in WRAPPERS else save_model)(base, variant)
    settings = f"finetune.lora.targets=[{targets}]", "finetune.lora.dropout=0.1"
    one_rank.train(pretrained_config(run, base, *LORA, *settings))
    ours = our_logits(one_rank, f"checkpoint.init_from={run}")
    assert (ours - logits_of(original, sample_ids())).abs().max() > 0.01
    adapter = export(run, tmp_path / "adapter", "--adapter")
    # transformers' text-only class would not tie the head of that one.
    assert (adapter / "adapter_base").exists() == (variant == "qwen3_5")
    assert_close(logits_in_peft(adapter, base if variant in ONLY_MULTIMODAL else None), ours)
    put_beside(adapter, base)
    assert_close(our_logits(one_rank, "model.name=hf", f"model.path={base}"), ours)


@pytest.mark.parametrize(
    "variant",
    [*ONE_OF_EACH_FAMILY, *WRAPPERS] if os.environ.get("WHOLE_MATRIX") else ["qwen3_moe", "gemma3"],
)
def test_an_adapter_on_a_run_brings_its_base(tmp_path, one_rank, caplog, variant):
    base, first, second = tmp_path / "base", tmp_path / "first", tmp_path / "second"
    (save_wrapper if variant in WRAPPERS else save_model)(base, variant)
    one_rank.train(pretrained_config(first, base, *LORA))
    later = (*LORA, "finetune.name=dpo_lora", "dataset.seq_length=128")
    whole = "finetune.lora.also_train=[norms]"
    one_rank.train(small_config(second, *later, whole, f"checkpoint.init_from={first}"))
    export(second, tmp_path / "adapter", "--adapter")
    adapter = export(second, tmp_path / "adapter", "--adapter", "--overwrite")
    ours = our_logits(one_rank, f"checkpoint.init_from={second}")
    is_wrapped = config_of(adapter / "adapter_base")["model_type"] in ONLY_MULTIMODAL
    assert_close(logits_in_peft(adapter, adapter / "adapter_base" if is_wrapped else None), ours)
    # That base stops where the answers end, so there is nothing to warn of.
    load = load_wrapper if is_wrapped else load_model
    assert 2 in load(adapter / "adapter_base").generation_config.eos_token_id
    assert "eos_token_id" not in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        "model.rope_theta=7",
        "model.vocab_size=120 finetune.lora.also_train=[embedding,output_layer]",
        "an adapter beside the base",
    ],
)
def test_an_adapter_brings_a_base_that_the_run_has_changed(tmp_path, one_rank, change):
    base, run = tmp_path / "base", tmp_path / "run"
    save_model(base, "qwen2")
    if "=" not in change:
        save_peft_adapter(base)
    one_rank.train(pretrained_config(run, base, *LORA, *(change.split() if "=" in change else ())))
    adapter = export(run, tmp_path / "adapter", "--adapter")
    assert_close(logits_in_peft(adapter), our_logits(one_rank, f"checkpoint.init_from={run}"))


def save_peft_adapter(base, **settings):
    """One that PEFT made, with every trained tensor moved, beside the base's weights."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(**{"r": 3, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = get_peft_model(load_model(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(base)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("qwen2", {"use_rslora": True, "bias": "lora_only", "layers_to_transform": [1]}),
        ("qwen2", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"0.self_attn.q_proj": 3}}),
        ("qwen2", {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_an_adapter_beside_the_weights_is_applied(tmp_path, one_rank, variant, settings):
    from transformers import AutoModelForCausalLM

    plain = logits_of(save_model(tmp_path, variant), sample_ids())
    save_peft_adapter(tmp_path, **settings)
    theirs = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), sample_ids())
    assert (theirs - plain).abs().max() > 0.01
    model = "model.name=hf", f"model.path={tmp_path}"
    assert_close(our_logits(one_rank, *model), theirs)
    assert_close(our_logits(one_rank, *model, "model.apply_adapter=false"), plain)


def test_an_adapter_on_the_hub_goes_on_the_base_that_it_names(tmp_path, monkeypatch):
    served, base = tmp_path / "served", tmp_path / "base"
    save_model(base, "qwen3")
    save_peft_adapter(base)
    shutil.copytree(base, served)
    with serving(served, tmp_path / "home") as hub:
        hub.use_in_this_process(monkeypatch)
        model = pretrained_config(None, MODEL).model
        files, adapter = model_files(model)
        assert {file.parent for file in files} == {base}
        assert adapter.read_bytes() == (served / adapter.name).read_bytes()
        shutil.rmtree(base)
        with pytest.raises(UserError, match="the base which the adapter in"):
            model_files(model)


def test_a_reference_is_another_one_when_its_adapter_changes(tmp_path):
    base, digests = tmp_path / "base", set()
    for alpha in (8, 9):
        shutil.rmtree(base, ignore_errors=True)
        save_model(base, "qwen3")
        save_peft_adapter(base, lora_alpha=alpha)
        origin = Origin.of(pretrained_config(None, base))
        digests.add(weights_digest(origin, Cache(str(tmp_path / "cache"))))
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("settings", "edits", "reason"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"r": 4}, r"is \[3, 32\], not \[4, 32\]"),
        ({"target_modules": ["embed_tokens"]}, {}, "no place for .*lora_embedding_A"),
        ({"target_modules": ["lm_head"]}, {}, "tied to the embedding"),
        ({"modules_to_save": ["lm_head"]}, {}, "unties"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, settings, edits, reason):
    from launcher.weights.huggingface.reading import HuggingFaceWeights

    save_model(tmp_path, "qwen3")
    save_peft_adapter(tmp_path, **settings)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    config = pretrained_config(None, tmp_path)
    with pytest.raises(UserError, match=f"{reason}.*apply_adapter=false"):
        HuggingFaceWeights(config.model, config.description).read(config.description.embedding)
