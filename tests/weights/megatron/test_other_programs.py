"""Transformer Engine's and MindSpeed's forms, made by rewriting what Megatron-LM saved.

Neither runs on a CPU, so their names and shapes are those of their source code.
"""

import re
from argparse import Namespace

import pytest
import torch

from launcher.__main__ import main
from tests.weights.huggingface import models
from tests.weights.megatron.checkpoints import (
    FIXTURES,
    RANK_FILE,
    assert_equal_tensors,
    copy_of,
    imported_tensors,
    load,
    rank_files,
    rewrite,
    run_import,
)

TRANSFORMER_ENGINE = {
    r"input_layernorm\.": "self_attention.linear_qkv.layer_norm_",
    r"self_attention\.(q|kv)_layernorm\.": r"self_attention.linear_\1_up_proj.layer_norm_",
    r"local_experts\.(\d+)\.(.*)": r"\2\1",
}


def renamed(tensors, renames):
    def new_name(name):
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {new_name(name): tensor for name, tensor in tensors.items()}


@pytest.fixture
def check(tmp_path):
    """That a fixture still gives the same weights after a change of its files."""

    def check(name, change):
        expected = imported_tensors(FIXTURES / name, tmp_path / "expected")
        source = rewrite(copy_of(name, tmp_path), change)
        assert_equal_tensors(imported_tensors(source, tmp_path / "found"), expected)

    return check


@pytest.mark.parametrize("name", ["legacy_gpt2", "legacy_deepseek"])
def test_transformer_engines_names(check, name):
    dense = {r"(layers\.0\.)pre_mlp_layernorm\.": r"\1mlp.linear_fc1.layer_norm_"}

    def change(content):
        content["model"] = renamed(content["model"], TRANSFORMER_ENGINE | dense)
        content["model"]["decoder.layers.0.mlp.linear_fc2._extra_state"] = torch.ones(3).byte()

    check(name, change)


@pytest.mark.parametrize("splits_heads", [False, True])
def test_mindspeeds_latent_attention(check, splits_heads):
    halves = {"q": ("qk_nope", "qk_rope"), "kv": ("kv_nope", "v")}

    def change(content):
        tensors, arguments = content["model"], content["args"]
        for layer in range(arguments.num_layers):
            start = f"decoder.layers.{layer}.self_attention.linear_"
            down = [tensors.pop(f"{start}{kind}_down_proj.weight") for kind in halves]
            tensors[f"{start}qkv.weight"] = torch.cat(down)
            for kind, names in halves.items() if splits_heads else ():
                by_head = tensors.pop(f"{start}{kind}_up_proj.weight").unflatten(0, (4, -1))
                parts = by_head.tensor_split([arguments.qk_head_dim], dim=1)
                for name, part in zip(names, parts, strict=True):
                    tensors[f"{start}{name}.weight"] = part.flatten(0, 1)

    check("legacy_deepseek", change)


def test_empty_layers_drop_out(check):
    def change(content):
        content["args"].num_layers, content["args"].noop_layers = 4, {0, 3}
        if "embedding.word_embeddings.weight" in content["model"]:
            content["model"] = renamed(content["model"], {r"layers\.0\.": "layers.1."})

    check("legacy_gpt2", change)


def test_dualpipev_goes_back_up_the_stages(tmp_path):
    expected = imported_tensors(FIXTURES / "legacy_interleaved", tmp_path / "expected")
    paths = rank_files(copy_of("legacy_interleaved", tmp_path))
    first, last = map(load, paths)
    first["model1"], last["model1"] = last["model1"], first["model1"]
    for path, content in zip(paths, (first, last), strict=True):
        content["args"].schedules_method = "dualpipev"
        torch.save(content, path)
    assert_equal_tensors(imported_tensors(paths[0].parents[2], tmp_path / "found"), expected)


def test_the_ema_is_taken_when_asked_for(tmp_path, capsys):
    source = copy_of("legacy_tensor_2", tmp_path)
    assert run_import(source, tmp_path / "none", "--weights", "ema") == 2
    assert "has no ema_model" in capsys.readouterr().err

    def add_ema(content):
        tensors = content["model"].items()
        content["ema_model"] = {name: 2 * each for name, each in tensors if each is not None}

    raw = imported_tensors(rewrite(source, add_ema), tmp_path / "raw")
    ema = imported_tensors(source, tmp_path / "ema", "--weights", "ema")
    assert_equal_tensors(ema, {name: 2 * each for name, each in raw.items()})


def test_views_of_one_bf16_buffer_as_the_distributed_optimizer_leaves_them(tmp_path):
    def change(content):
        tensors = {name: each for name, each in content["model"].items() if each is not None}
        buffer = torch.cat([each.flatten() for each in tensors.values()]).bfloat16()
        views = buffer.split([each.numel() for each in tensors.values()])
        for (name, each), view in zip(tensors.items(), views, strict=True):
            content["model"][name] = view.view(each.shape)

    exact = imported_tensors(FIXTURES / "legacy_tensor_2", tmp_path / "exact")
    found = imported_tensors(
        rewrite(copy_of("legacy_tensor_2", tmp_path), change), tmp_path / "run"
    )
    assert_equal_tensors(found, {name: each.bfloat16().float() for name, each in exact.items()})


def converted_by_mindspeed(tensors):
    """A Qwen3-Next's tensors, under the names that MindSpeed-LLM's converter gives them."""
    for name in [name for name in tensors if "gate_proj" in name]:
        both = [tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))]
        tensors[name.replace("gate_proj", "linear_fc1")] = torch.cat(both)
    renames = {
        r"model\.embed_tokens": "embedding.word_embeddings",
        r"model\.norm": "decoder.final_layernorm",
        r"model\.layers": "decoder.layers",
        "lm_head": "output_layer",
        "self_attn|linear_attn": "self_attention",
        r"\.o_proj": ".linear_proj",
        r"\.(q|k)_norm": r".\1_layernorm",
        "post_attention_layernorm": "pre_mlp_layernorm",
        r"mlp\.gate\.": "mlp.router.",
        "down_proj": "linear_fc2",
        r"\.experts\.": ".experts.local_experts.",
        r"shared_expert_gate\.weight": "shared_experts.gate_weight",
        r"shared_expert\.": "shared_experts.",
    }
    return renamed(tensors, renames)


def test_a_converted_qwen3_next_takes_its_shape_from_the_model_it_came_from(tmp_path, capsys):
    original = models.save_model(tmp_path / "original", "qwen3_next")
    tensors = converted_by_mindspeed(models.read_tensors(tmp_path / "original"))
    path = tmp_path / "mcore/iter_0000001/mp_rank_00" / RANK_FILE
    path.parent.mkdir(parents=True)
    content = {"args": Namespace(tensor_model_parallel_size=1), "iteration": 1, "model": tensors}
    torch.save(content, path, pickle_protocol=4)
    source, run = path.parents[1], tmp_path / "run"
    assert run_import(source, run) == 2
    assert "model.path=FOLDER_OR_HUB_ID" in capsys.readouterr().err
    assert run_import(source, run, f"model.path={tmp_path / 'original'}") == 0
    assert main(["export", str(run), str(tmp_path / "hf")]) == 0
    ids, exported = models.sample_ids(), models.load_model(tmp_path / "hf")
    assert torch.equal(models.logits_of(exported, ids), models.logits_of(original, ids))
