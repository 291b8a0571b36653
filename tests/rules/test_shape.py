"""A key of the model's shape that could have no effect, or cannot be built, is refused by name."""

import json

import pytest

from launcher.errors import ConfigError
from launcher.families.config_json import config_from_shape
from tests.support.configs import small_config

EXPERTS = "model.moe.num_experts=8"
LATENT = "model.latent_attention.key_value_rank=8"
SPARSE = f"{LATENT} model.indexer.top_k=8"
GEMMA4 = "model.family=gemma4_text model.qk_norm=true"
SIGMOID = f"{EXPERTS} model.moe.score_function=sigmoid"
YARN = "model.rope_scaling.type=yarn"


# The last setting of each is the key that the error names.
@pytest.mark.parametrize(
    "settings",
    [
        "model.layer_types=[sliding,full]",
        "model.layer_types=full model.sliding_window=8",
        "model.sliding_rope_theta=100",
        "model.position_embedding=learned model.rope_layers=[true,false]",
        "model.delta_net.conv_size=2 model.delta_net=",
        "model.layer_types=linear model.delta_net.num_value_heads=6",
        "model.activation_limit=3",
        "model.query_growth=0.1",
        "model.rope_scaling.beta_fast=16",
        "model.rope_scaling.type=yarn model.rope_scaling.short_factors=[1]",
        "model.rope_scaling.type=yarn model.rope_scaling.beta_fast=0.5",
        "model.rope_scaling.type=longrope model.rope_scaling.short_factors=[1,2]",
        f"{LATENT} model.qk_norm=true",
        f"{LATENT} model.num_query_groups=2",
        f"{LATENT} model.rope_fraction=0.5",
        f"{LATENT} model.latent_attention.rope_head_size=18",
        f"{LATENT} model.latent_attention.rope_head_size=3",
        f"{LATENT} megatron.softmax_scale=1.0",
        "model.latent_attention.query_rank=8 model.latent_attention.key_value_rank=",
        "model.indexer.top_k=8 model.indexer=",
        f"{SPARSE} model.indexer.head_size=4",
        f"{SPARSE} model.indexer.shared_layers=[0]",
        f"{SPARSE} model.indexer.shared_layers=[4]",
        f"{SPARSE} model.sliding_window=8",
        f"{SPARSE} model.attention_dropout=0.1",
        f"{SPARSE} finetune.name=lora model.indexer.loss_weight=1",
        f"{SPARSE} parallel.context=2 parallel.context_algorithm=all_to_all",
        "model.gemma4.shared_layers=1 model.gemma4=",
        f"{GEMMA4} model.gemma4.shared_layers=4",
        f"{GEMMA4} model.gemma4.full_head_size=7",
        f"{GEMMA4} model.gemma4.shared_layers=1 model.mtp.num_layers=1 model.mtp=",
        f"{GEMMA4} model.gemma4.full_num_query_groups=1 model.layer_types=[full,sliding] "
        "model.sliding_window=8 parallel.tensor=2",
        "dataset.eod_mask_loss=true finetune.name=sft dataset.eod_mask_loss=",
        "model.moe.top_k=2 model.moe.num_experts=",
        f"{EXPERTS} model.moe.dense_layers=[4]",
        f"{EXPERTS} model.moe.dense_layers=[0,1,2,3]",
        f"{EXPERTS} model.moe.shared_gate=true",
        f"{EXPERTS} model.moe.bias_update_rate=0.1",
        f"{EXPERTS} model.moe.top_groups=2",
        f"{EXPERTS} model.moe.group_score_experts=1",
        f"model.moe.num_groups=3 {EXPERTS}",
        f"{EXPERTS} model.moe.num_groups=8 model.moe.top_groups=1",
        f"{EXPERTS} model.moe.num_groups=4 model.moe.group_score_experts=3",
        f"{EXPERTS} model.moe.num_groups=8 model.moe.top_groups=8 model.moe.group_score_experts=2",
        f"{EXPERTS} model.moe.shared_ffn_hidden_size=3 parallel.tensor=2",
        f"{SIGMOID} megatron.moe_expert_capacity_factor=1.0",
        f"{SIGMOID} megatron.moe_router_load_balancing_type=seq_aux_loss",
        "model.activation=geglu megatron.glu_linear_offset=1.0",
    ],
)
def test_it_is_refused(settings):
    words = settings.split()
    with pytest.raises(ConfigError) as caught:
        small_config(None, *(word for word in words if not word.endswith("=")))
    assert caught.value.problems[0].startswith(f"{words[-1].partition('=')[0]}: ")


@pytest.mark.parametrize(("window", "is_named"), [(32, True), (31, False)])
def test_a_window_that_no_row_exceeds_is_named(window, is_named):
    warnings = small_config(None, f"model.sliding_window={window}").warnings
    assert any("model.sliding_window has no effect" in each for each in warnings) == is_named


@pytest.mark.parametrize(
    "settings",
    [
        "model.sliding_window=8 model.layer_types=[full,full,full,full,sliding]",
        f"{EXPERTS} model.moe.top_groups=2 model.moe.num_groups=2",
        f"{YARN} model.rope_scaling.mscale=2",
        f"{YARN} model.rope_scaling.mscale_all_dim=2",
        f"{YARN} model.rope_scaling.low_freq_factor=2",
        "model.rope_scaling.type=linear model.rope_scaling.original_max_positions=16",
    ],
)
def test_a_key_without_effect_is_named(settings):
    (warning,) = small_config(None, *settings.split()).warnings
    assert warning.startswith(settings.split()[-1].partition("=")[0])


def as_pretrained(folder, settings):
    """The overrides that start from the config.json of this shape."""
    model = small_config(None, "model.max_positions=64", *settings.split()).model
    (folder / "config.json").write_text(json.dumps(config_from_shape(model)))
    return "model.name=hf", f"model.path={folder}"


def test_full_layers_drop_a_pretrained_window(tmp_path):
    base = as_pretrained(tmp_path, "model.sliding_window=8")
    assert small_config(None, *base).model.sliding_window == 8
    assert small_config(None, *base, "model.layer_types=[full]").model.sliding_window is None


def test_yarn_on_trained_weights_needs_their_length(tmp_path):
    base = as_pretrained(tmp_path, "")
    with pytest.raises(ConfigError, match=r"original_max_positions: .*at most 64"):
        small_config(None, *base, YARN)
    base = as_pretrained(tmp_path, f"{YARN} model.rope_scaling.original_max_positions=16")
    assert small_config(None, *base, YARN).model.rope_scaling.original_max_positions == 16


@pytest.mark.parametrize("weights", [(0.25, 0), (0, 0.25)])
def test_a_deepseek_export_keeps_its_balancing_loss(tmp_path, weights):
    shape = (
        f"{LATENT} {EXPERTS} model.moe.shared_ffn_hidden_size=128 model.moe.normalize_top_k=false "
        f"model.moe.aux_loss_coeff={weights[0]} model.moe.sequence_aux_loss_coeff={weights[1]}"
    )
    moe = small_config(None, *as_pretrained(tmp_path, shape)).model.moe
    assert (moe.aux_loss_coeff, moe.sequence_aux_loss_coeff) == weights
