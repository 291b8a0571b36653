"""What is special to Qwen3-Next and Qwen3.5. test_every_family.py trains them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from launcher import Config
from launcher.errors import UserError
from launcher.families.config_json import shape_from_config
from launcher.families.registry import FAMILIES, choose_family
from launcher.weights.huggingface.reading import HuggingFaceWeights
from tests.weights.huggingface.models import make_model, read_tensors

HYBRID = {
    "layer_types": ["linear", "full"],
    **dict.fromkeys(("norm_zero_centered", "qk_norm", "attention_gate"), True),
}
EXPERTS = {"num_experts": 4, "shared_ffn_hidden_size": 8, "shared_gate": True}


@pytest.mark.parametrize(
    ("more", "family"), [({}, "qwen3_5_text"), ({"moe": EXPERTS}, "qwen3_next")]
)
def test_a_new_hybrid_is_exported_as_one_of_them(more, family):
    assert choose_family(Config(model=HYBRID | more).model).model_type == family


def test_none_of_them_holds_a_window():
    sliding = {"layer_types": ["linear", "sliding"], "sliding_window": 8}
    with pytest.raises(UserError, match=r"qwen3_5_text, cannot represent .*model\.layer_types"):
        choose_family(Config(model=HYBRID | sliding).model)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_next", "attention_bias", True),
        ("qwen3_next", "full_attention_interval", 0),
        ("qwen3_next", "layer_types", ["full_attention"] * 48),
        ("qwen3_5_text", "linear_conv_kernel_dim", None),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(family, key, value):
    with pytest.raises(UserError, match=key):
        shape_from_config({"model_type": family, key: value})


@settings(max_examples=10)
@given(st.sampled_from(["qwen3_next", "qwen3_5_text"]), st.integers(1, 3), st.integers(1, 3))
def test_storing_a_tensor_and_reading_it_back_changes_nothing(family, key_heads, repeats):
    heads = {"num_key_heads": key_heads, "num_value_heads": key_heads * repeats}
    config = Config(model=HYBRID | {"num_layers": 2, "num_query_groups": 2, "delta_net": heads})
    for tensor in config.description.tensors.values():
        stored, values = FAMILIES[family].stored_as(tensor), torch.randn(tensor.shape)
        pieces = stored.split(values)
        assert [piece.shape for piece in pieces] == list(stored.shapes().values())
        assert stored.join(pieces).equal(values)


@pytest.mark.slow
def test_experts_stacked_as_qwen_publishes_them_read_as_single_ones_do(tmp_path):
    model, found = make_model("qwen3_5_moe_text"), []
    for is_stacked in (True, False):
        folder = tmp_path / str(is_stacked)
        model.save_pretrained(folder, save_original_format=not is_stacked)
        assert ("model.layers.0.mlp.experts.gate_up_proj" in read_tensors(folder)) == is_stacked
        config = Config(model={"name": "hf", "path": str(folder)})
        weights = HuggingFaceWeights(config.model, config.description)
        found.append([weights.read(tensor) for tensor in config.description.tensors.values()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_the_full_size_model_has_as_many_parameters_as_in_transformers(family):
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(AutoConfig.for_model(family)).num_parameters()
    description = Config(model=shape_from_config({"model_type": family})).description
    assert sum(each.tensor.size * each.total for each in description.repeated_tensors()) == expected
