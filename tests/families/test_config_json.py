import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from launcher import Config
from launcher.errors import UserError
from launcher.families import FAMILIES, choose_family
from launcher.families.config_json import config_from_shape, read_shape, shape_from_config
from launcher.files.vocabulary import tokenizer_size
from launcher.options.model import ModelOptions, MoeOptions
from tests.weights.huggingface.models import LLAMA3_ROPE, VARIANTS, make_config, save_tokenizer

CLASSIC = {
    "normalization": "layernorm",
    "activation": "gelu",
    "position_embedding": "learned",
    "bias": True,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_fields_get_the_defaults_of_transformers(family):
    spelled_out = AutoConfig.for_model(family).to_dict()
    assert shape_from_config({"model_type": family}) == shape_from_config(spelled_out)


def test_old_and_new_rope_settings_read_alike():
    old = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}
    new = {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5, **LLAMA3_ROPE}}
    shape = shape_from_config(old)
    assert shape == shape_from_config(new)
    assert shape["rope_theta"] == 5e5
    assert list(shape["rope_scaling"].values()) == ["llama3", 6.0, 1.5, 5.0, 64]
    oldest = {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4}}
    assert shape_from_config(oldest)["rope_scaling"]["factor"] == 4


@pytest.mark.parametrize("variant", VARIANTS)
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
        ("gemma2", {}, "model_type 'gemma2'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClass"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(tmp_path, family, fields, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **fields}))
    with pytest.raises(UserError, match=rf"^model\.path: .*{named}"):
        read_shape(str(tmp_path))


@pytest.mark.parametrize(
    ("fields", "has_window"),
    [
        ({"model_type": "mistral"}, True),
        ({"model_type": "qwen2"}, False),
        ({"model_type": "qwen2", "use_sliding_window": True}, True),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 32}, False),
        ({"model_type": "qwen3_moe", "use_sliding_window": True}, True),
    ],
)
def test_rows_longer_than_a_sliding_window_are_refused(tmp_path, fields, has_window):
    (tmp_path / "config.json").write_text(json.dumps({"sliding_window": 64, **fields}))
    model = {"name": "hf", "path": str(tmp_path)}
    Config(model=model, dataset={"seq_length": 64})
    if has_window:
        with pytest.raises(UserError, match="sliding_window"):
            Config(model=model, dataset={"seq_length": 65})
    else:
        assert Config(model=model, dataset={"seq_length": 65}).model.sliding_window is None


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
    ],
)
def test_a_new_model_takes_the_first_family_that_holds_it(fields, family):
    assert choose_family(Config(model=fields).model).model_type == family


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_fraction": 0.5}, "model.rope_fraction=0.5"),
        ({"activation": "gelu"}, "model.activation=gelu"),
        ({"moe": {"num_experts": 4}}, "qwen3_moe, can't hold model.qk_norm"),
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
