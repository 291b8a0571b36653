import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from launcher import Config
from launcher.errors import UserError
from launcher.families.config_json import config_from_shape, read_shape, shape_from_config
from launcher.families.registry import FAMILIES, choose_family
from launcher.files.vocabulary import tokenizer_size
from launcher.options.blocks import MoeOptions, RopeScaling
from launcher.options.model import ModelOptions
from tests.weights.huggingface.models import (
    LLAMA3_ROPE,
    LLAMA_LIKE,
    VARIANTS,
    make_config,
    save_tokenizer,
)

CLASSIC = {
    "normalization": "layernorm",
    "activation": "gelu",
    "position_embedding": "learned",
    "bias": True,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_fields_get_the_defaults_of_transformers(family):
    bare = {"model_type": family}
    if FAMILIES[family].type_alone:
        wrapper = FAMILIES[family].wrapper
        text = {"model_type": (*wrapper.text_types, family)[0]}
        bare = {"model_type": wrapper.model_type, "text_config": text, "tie_word_embeddings": False}
    spelled_out = AutoConfig.for_model(**json.loads(json.dumps(bare))).to_dict()
    assert shape_from_config(bare) == shape_from_config(spelled_out)


def test_kimi_k2_is_a_deepseek_v3():
    config = make_config("deepseek_v3").to_dict()
    assert shape_from_config(config | {"model_type": "kimi_k2"}) == shape_from_config(config)


def test_old_and_new_rope_settings_read_alike():
    old = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}
    new = {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}}
    shape = shape_from_config(old)
    assert shape == shape_from_config(new)
    assert shape["rope_theta"] == 5e5
    assert list(shape["rope_scaling"].values())[:5] == ["llama3", 6.0, 1.5, 5.0, 64]
    oldest = {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4}}
    assert shape_from_config(oldest)["rope_scaling"]["factor"] == 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_shape_comes_back_through_the_config_of_transformers(variant):
    shape = shape_from_config(make_config(variant).to_dict())
    written = config_from_shape(Config(model=shape).model)
    assert shape_from_config(json.loads(json.dumps(written))) == shape
    assert shape_from_config(AutoConfig.for_model(**written).to_dict()) == shape


@pytest.mark.parametrize("variant", LLAMA_LIKE)
def test_transformers_reads_our_config_as_its_own(variant):
    original = make_config(variant)
    model = Config(model=shape_from_config(original.to_dict())).model
    ours = AutoConfig.for_model(**config_from_shape(model)).to_dict()
    expected = original.to_dict() | ({"n_inner": 128} if variant == "gpt2" else {})
    for key, value in expected.items():
        if key != "architectures" and not key.endswith(("token_id", "pdrop")):
            assert ours[key] == value, key


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("mamba", {}, "model_type 'mamba'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClass"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4, "beta": 1}}, "beta"),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["full_attention"]}, "32 layers"),
        ("gemma2", {"num_hidden_layers": 1, "layer_types": ["chunked"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "n_group"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "kv_lora_rank"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, family, fields, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **fields}))
    with pytest.raises(UserError, match=rf"^model\.path: .*{named}"):
        read_shape(str(tmp_path))


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen2"},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 32},
        {"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 5},
        {"model_type": "gemma3_text"},
        {"model_type": "gpt_oss"},
    ],
)
def test_the_same_layers_slide_as_in_transformers(tmp_path, fields):
    (tmp_path / "config.json").write_text(json.dumps({"sliding_window": 64, **fields}))
    model = Config(model={"name": "hf", "path": str(tmp_path)}, dataset={"seq_length": 65}).model
    types = [f"{model.layer_type(number)}_attention" for number in range(model.num_layers)]
    assert types == AutoConfig.from_pretrained(tmp_path).layer_types


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({"model_type": "mixtral", "router_aux_loss_coef": 0.02}, (0.02, 0)),
        ({"model_type": "gpt_oss", "router_aux_loss_coef": 0.9}, (0.001, 0)),
        ({"model_type": "deepseek_v2", "aux_loss_alpha": 0.003, "seq_aux": True}, (0, 0.003)),
        ({"model_type": "deepseek_v2", "aux_loss_alpha": 0.003, "seq_aux": False}, (0.003, 0)),
        ({"model_type": "deepseek_v3"}, (0, 0)),
    ],
)
def test_the_weights_of_the_balancing_losses(fields, weights):
    moe = shape_from_config(fields)["moe"]
    assert (moe["aux_loss_coeff"], moe["sequence_aux_loss_coeff"]) == weights


def test_a_typed_key_of_a_section_leaves_the_others_as_the_model_has_them(tmp_path):
    make_config("deepseek_v3").save_pretrained(tmp_path)
    source = {"name": "hf", "path": str(tmp_path)}
    typed = {"moe": {"bias_update_rate": 0.0}, "rope_scaling": {"factor": 9.0}}
    expected = Config(model=source).model.model_dump()
    for section, values in typed.items():
        expected[section] |= values
    assert Config(model=source | typed).model.model_dump() == expected
    other_method = Config(model=source | {"rope_scaling": {"type": "linear"}}).model.rope_scaling
    assert other_method == RopeScaling(type="linear")


@pytest.mark.parametrize("text", [None, "", "{", "[]"])
def test_a_folder_without_a_readable_config_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"model\.path: .*config\.json"):
        Config(model={"name": "hf", "path": str(tmp_path)})


KEYS = sorted({key for variant in VARIANTS for key in make_config(variant).to_dict()})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(["", "llama3"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(list(FAMILIES)), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_config_gives_a_whole_shape_or_a_short_error(family, fields):
    try:
        shape = shape_from_config({"model_type": family, **fields})
    except UserError:
        return
    assert None not in [shape[key] for key in ("hidden_size", "head_size", "tie_embeddings")]


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({}, "llama"),
        ({"num_heads": 3, "head_size": 8}, "mistral"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qk_norm": True}, "qwen3"),
        ({"qk_norm": True, "moe": {"num_experts": 4}}, "qwen3_moe"),
        (CLASSIC, "gpt2"),
        ({"moe": {"num_experts": 4}}, "mixtral"),
        ({"rope_fraction": 0.5}, "phi3"),
        ({"sliding_window": 8, "layer_types": ["sliding", "full"]}, "mistral"),
        ({"mtp": {"num_layers": 1}}, "llama"),
    ],
)
def test_a_new_model_takes_the_first_family_that_holds_it(fields, family):
    assert choose_family(Config(model=fields).model).model_type == family


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_fraction": 0.5, "qk_norm": True}, "model.rope_fraction=0.5"),
        ({"post_norms": True}, "model.post_norms=True"),
        ({"latent_attention": {"key_value_rank": 8}}, "model.latent_attention"),
        (
            {"moe": {"num_experts": 4, "scale": 2.0}},
            "mixtral, cannot represent model.moe.scale=2.0",
        ),
        ({"activation": "gelu"}, "model.activation=gelu"),
        ({**CLASSIC, "num_query_groups": 2}, "model.num_query_groups=2"),
        ({"family": "qwen2"}, "model.qkv_bias"),
        ({"family": "lama"}, "llama"),
    ],
)
def test_a_shape_that_no_family_holds_is_refused_by_field(fields, named):
    with pytest.raises(UserError, match=named):
        choose_family(Config(model=fields).model)


def test_tokenizer_size_counts_added_tokens(tmp_path):
    save_tokenizer(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<one>", "<two>"])
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer_size(str(tmp_path)) == len(tokenizer) == 101


def test_reading_a_shape_imports_nothing_slow(tmp_path):
    make_config("qwen3").save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    code = (
        "import sys; from launcher.families.config_json import read_shape;"
        "from launcher.files.vocabulary import tokenizer_size;"
        "read_shape(sys.argv[1]); tokenizer_size(sys.argv[1]);"
        "assert not {'torch', 'transformers', 'huggingface_hub.hf_api'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_no_family_holds_a_key_that_it_has_never_heard_of():
    class LaterExperts(MoeOptions):
        shared: int = 0

    class LaterModel(ModelOptions):
        logit_scale: float = 1.0
        moe: LaterExperts | None = None

    shape = Config(model={"qk_norm": True, "moe": {"num_experts": 4}}).model.model_dump()
    assert choose_family(LaterModel(**shape)).model_type == "qwen3_moe"
    with pytest.raises(UserError, match=r"model.logit_scale=2.0 \(needs 1.0\)"):
        choose_family(LaterModel(**shape, logit_scale=2.0))
    with pytest.raises(UserError, match=r"model.moe.shared=1 \(needs 0\)"):
        choose_family(LaterModel(**shape | {"moe": shape["moe"] | {"shared": 1}}))
