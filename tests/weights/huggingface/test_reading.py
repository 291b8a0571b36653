import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import Config
from launcher.errors import UserError
from launcher.families.registry import FAMILIES
from tests.weights.huggingface.models import (
    assert_same_tensors,
    make_model,
    save_model,
)
from tests.weights.huggingface.published import read_all, rewrite

NORM = "model.norm.weight"


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([2, 4]))
def test_each_query_group_holds_its_queries_then_its_key_and_value(groups, per_group, head):
    fields = {"num_heads": groups * per_group, "num_query_groups": groups, "head_size": head}
    tensors = Config(model=fields | {"qkv_bias": True}).description.tensors
    stored = FAMILIES["qwen2"].stored_as(tensors["decoder.layers.1.self_attention.linear_qkv.bias"])
    query, key, value = (
        (start + torch.arange(heads)).repeat_interleave(head)
        for start, heads in ((0, groups * per_group), (100, groups), (200, groups))
    )
    joined = stored.join([query, key, value])
    assert joined[::head].tolist() == [
        number
        for group in range(groups)
        for number in (*range(group * per_group, (group + 1) * per_group), 100 + group, 200 + group)
    ]
    torch.testing.assert_close(stored.split(joined), [query, key, value])


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("qwen3", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]}),
        ("qwen3", lambda t: {k.replace("model.embed_tokens", "lm_head"): v for k, v in t.items()}),
        ("qwen2", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}),
        (
            "gpt2",
            lambda t: (
                {k.removeprefix("transformer."): v for k, v in t.items()}
                | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
            ),
        ),
        ("qwen3_moe", lambda t: make_model("qwen3_moe").state_dict()),
    ],
    ids=["tied twice", "tied as the head", "rope buffer", "no prefix", "stacked experts"],
)
def test_other_ways_to_store_the_same_model_read_alike(tmp_path, variant, change):
    save_model(tmp_path, variant)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = read_all(tmp_path)
    rewrite(tmp_path, change)
    assert_same_tensors(read_all(tmp_path), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"lacks {NORM}"),
        (lambda t: t | {"score.weight": torch.ones(2)}, "no place for: score.weight"),
        (lambda t: t | {NORM: torch.ones(31)}, rf"{NORM} is \[31\], not \[32\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"{NORM} is I8"),
        (lambda t: t | {"lm_head.weight": torch.ones(101, 32)}, "tie_word_embeddings"),
    ],
)
def test_tensors_that_do_not_match_the_config_are_named(tmp_path, change, message):
    save_model(tmp_path, "qwen3")
    rewrite(tmp_path, change)
    with pytest.raises(UserError, match=message):
        read_all(tmp_path)


@pytest.mark.parametrize("damage", ["cut", "empty", "deleted"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    save_model(tmp_path, "qwen3")
    shard = sorted(tmp_path.glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[: -4 if damage == "cut" else 0])
    if damage == "deleted":
        shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        read_all(tmp_path)


def test_an_index_cannot_name_files_outside_its_folder(tmp_path):
    save_model(tmp_path, "qwen3")
    index = {"weight_map": {NORM: "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="weight_map"):
        read_all(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    model = make_model("qwen3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        read_all(tmp_path)
