"""The allow-list of `megatron.*`: what it refuses and warns of, and that it tells the truth."""

import pytest
import torch

from launcher.errors import ConfigError
from launcher.releases import is_before
from launcher.rules.megatron.allowed import ALLOWED
from launcher.rules.megatron.consequences import inherited_fields, unexportable_fields
from launcher.rules.megatron.installed import installed_fields
from tests.support import probes
from tests.support.configs import losses, saved_tensors, small_config

EXPERTS = "model.moe.num_experts=4"
SPEC = "model.spec=launcher.model.spec:layer_spec"
GELU = "model.activation=gelu model.bias=true"
GROUPS = f"{EXPERTS} megatron.moe_router_num_groups=2"
CAPACITY = f"{EXPERTS} megatron.moe_expert_capacity_factor=0.5"
INTERLEAVED = "parallel.pipeline=2 parallel.virtual_pipeline=2"


def build(settings, run_dir=None):
    return small_config(run_dir, *settings.split())


def problem(settings):
    with pytest.raises(ConfigError) as caught:
        build(settings)
    (found,) = caught.value.problems
    return found


@pytest.mark.parametrize(
    ("base", "setting", "reason"),
    [
        (EXPERTS, "moe_router_load_balancing_type=aux_los", "is not one of aux_loss"),
        (EXPERTS, "moe_router_load_balancing_type=[aux_loss]", "is not one of aux_loss"),
        ("", "softmax_scale=0", "above 0"),
        ("", "softmax_scale=-1", "above 0"),
        ("", "embedding_init_method_std=-1", "from 0 up"),
        (EXPERTS, "moe_z_loss_coeff=-1", "from 0 up"),
        (EXPERTS, "moe_token_dispatcher_type=flex", "model.spec for flex"),
        (f"{EXPERTS} finetune.name=sft finetune.variable_seq_lengths=true",
         "moe_token_dispatcher_type=allgather", "variable_seq_lengths=false"),
        ("", "no_rope_freq=3", "a divisor of model.num_layers"),
        ("", "no_rope_freq=[0,1]", "a flag for each layer"),
        (GROUPS, "moe_router_group_topk=3", "at most megatron.moe_router_num_groups"),
        ("model.activation=gelu_tanh", "bias_activation_fusion=true", "it needs swiglu"),
        ("train.recompute=selective", "recompute_modules=[core_atn]", "other names than core_attn"),
        (INTERLEAVED, "microbatch_group_size_per_vp_stage=3", "the last group included"),
        (SPEC, "mtp_num_layers=1", "outside its layers"),
        (f"{SPEC} model.spec_fields=[mtp_num_layers]", "mtp_num_layers=1", "outside its layers"),
        ("", "window_size=[8,0]", "they read model.sliding_window"),
        (EXPERTS, "moe_router_enable_expert_bias=true", "set model.moe instead"),
        (SPEC, "window_size=[8,0]", "add 'model.spec_fields=[window_size]'"),
        (f"{SPEC} model.spec_fields=[fp8]", "window_size=[8,0]", "spec_fields=[fp8,window_size]"),
    ],
)  # fmt: skip
def test_what_is_invalid_or_could_not_run_is_refused(base, setting, reason):
    found = problem(f"{base} megatron.{setting}")
    assert found.startswith(f"megatron.{setting.partition('=')[0]}: ") and reason in found


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("model.spec_fields=[window_size]", "it needs model.spec"),
        (f"{SPEC} model.spec_fields=[window_sise]", "Did you mean megatron.window_size"),
        (f"{SPEC} model.spec_fields=[calculate_per_token_loss]", "own loop decides"),
        (f"{SPEC} model.spec_fields=[hidden_size]", "set model.hidden_size"),
    ],
)
def test_a_spec_declares_only_what_its_layers_can_read(settings, reason):
    found = problem(settings)
    assert found.startswith("model.spec_fields: ") and reason in found


def test_a_declared_field_is_accepted_and_inherited_and_stops_an_export():
    config = build(f"{SPEC} model.spec_fields=[window_size] megatron.window_size=[8,0]")
    assert not config.warnings
    assert inherited_fields(config.megatron) == config.megatron
    assert unexportable_fields(config.model, config.megatron) == config.megatron
    assert not unexportable_fields(config.model, {"apply_rope_fusion": True})


def test_a_field_at_its_default_is_accepted_in_silence():
    for name in (ALLOWED.keys() & installed_fields()) - {"batch_p2p_comm"}:
        default = ALLOWED[name].default
        assert not build(f"megatron.{name}={'null' if default is None else repr(default)}").warnings


def logits(one_rank, settings):
    config = build(f"model.init_std=0.2 model.num_layers=2 {settings}")
    return one_rank.call(probes.logits, config, torch.arange(32).view(2, 16) * 5)[0]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("base", "setting"),
    [
        (EXPERTS, "moe_router_num_groups=2"),
        (GROUPS, "moe_router_group_topk=2"),
        (EXPERTS, "moe_token_drop_policy=position"),
        (EXPERTS, "moe_expert_capacity_factor=-1"),
        ("model.position_embedding=learned", "rotary_interleaved=true"),
        ("model.position_embedding=learned", "no_rope_freq=2"),
        (GELU, "glu_linear_offset=1.0"),
        (GELU, "activation_func_clamp_value=0.1"),
        (f"{EXPERTS} model.moe.aux_loss_coeff=0 megatron.moe_router_load_balancing_type=sinkhorn",
         "moe_router_topk_scaling_factor=2"),
    ],
)  # fmt: skip
def test_a_field_that_is_said_to_have_no_effect_has_none(one_rank, base, setting):
    warning = f"megatron.{setting.partition('=')[0]} has no effect"
    assert any(each.startswith(warning) for each in build(f"{base} megatron.{setting}").warnings)
    assert torch.equal(logits(one_rank, f"{base} megatron.{setting}"), logits(one_rank, base))


@pytest.mark.engine
def test_a_fused_clamp_takes_effect_or_is_named(one_rank):
    fused = f"{EXPERTS} megatron.bias_activation_fusion=true"
    clamped = f"{fused} megatron.activation_func_clamp_value=0.1"
    is_ignored = torch.equal(logits(one_rank, clamped), logits(one_rank, fused))
    assert is_ignored == bool(build(clamped).warnings) == is_before("0.20")


# A config in which each field has its effect, and a value for it.
IN_EFFECT = [
    ("", "softmax_scale=1.0"),
    ("", "rotary_interleaved=true"),
    ("", "no_rope_freq=2"),
    ("", "glu_linear_offset=1.0"),
    ("", "bias_activation_fusion=true"),
    (GELU, "bias_activation_fusion=true"),
    ("", "activation_func_tanh_clamp_scale=0.5"),
    ("megatron.activation_func_tanh_clamp_scale=9", "activation_func_tanh_clamp_scale_linear=0.5"),
    ("", "mlp_chunks_for_training=2"),
    (EXPERTS, "activation_func_clamp_value=0.1"),
    (EXPERTS, "moe_router_load_balancing_type=seq_aux_loss"),
    (f"{EXPERTS} model.moe.aux_loss_coeff=0", "moe_router_load_balancing_type=sinkhorn"),
    (EXPERTS, "moe_z_loss_coeff=0.1"),
    (EXPERTS, "moe_input_jitter_eps=0.5"),
    (EXPERTS, "moe_router_score_function=sigmoid"),
    (EXPERTS, "moe_router_topk_scaling_factor=2"),
    (GROUPS, "moe_router_group_topk=1"),
    (EXPERTS, "moe_expert_capacity_factor=0.5"),
    (CAPACITY, "moe_token_drop_policy=position"),
    (CAPACITY, "moe_pad_expert_input_to_capacity=true"),
    (f"{EXPERTS} model.moe.top_k=1 model.moe.normalize_top_k=false",
     "moe_apply_probs_on_input=true"),
    (EXPERTS, "moe_router_force_load_balancing=true"),
    (EXPERTS, "moe_router_force_biased=2.0"),
    (EXPERTS, "moe_router_dtype=fp64"),
    (EXPERTS, "moe_token_dispatcher_type=allgather"),
]  # fmt: skip


@pytest.mark.engine
@pytest.mark.parametrize(
    ("base", "setting"),
    [case for case in IN_EFFECT if case[1].partition("=")[0] in installed_fields()],
)
def test_export_is_refused_exactly_when_evaluation_changes(one_rank, base, setting):
    config = build(f"{base} megatron.{setting}")
    assert not config.warnings
    difference = logits(one_rank, f"{base} megatron.{setting}") - logits(one_rank, base)
    is_refused = setting.partition("=")[0] in unexportable_fields(config.model, config.megatron)
    assert is_refused == (difference.abs().max() > 1e-4)


@pytest.mark.engine
def test_jitter_still_acts_in_training(train, tmp_path):
    for name, jitter in (("plain", 0), ("noisy", 0.5)):
        settings = f"{EXPERTS} train.steps=1 model.init_std=0.2"
        train(build(f"{settings} megatron.moe_input_jitter_eps={jitter}", tmp_path / name))
    assert losses(tmp_path / "noisy") != pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


@pytest.mark.engine
@pytest.mark.parametrize("layout", ["parallel.context=2", "parallel.tensor=2"])
def test_the_routers_losses_on_packed_rows_are_one_ranks(train, tmp_path, layout):
    settings = (
        f"{EXPERTS} megatron.moe_z_loss_coeff=0.1 finetune.name=sft dataset.neat_pack=true "
        "dataset.seq_length=128 train.steps=2 model.num_layers=2 optimizer.name=sgd "
        "optimizer.lr=1 optimizer.clip_grad=null schedule.name=const"
    )
    train(build(settings, tmp_path / "one"))
    train(build(f"{settings} {layout}", tmp_path / "two"))
    torch.testing.assert_close(
        saved_tensors(tmp_path / "two"), saved_tensors(tmp_path / "one"), rtol=0, atol=1e-5
    )


def windowed(config):
    from launcher.model.spec import layer_spec

    assert list(config.window_size) == [8, 0]
    return layer_spec(config)


@pytest.mark.engine
def test_init_from_inherits_what_changes_the_function(train, tmp_path):
    kept = f"model.spec={__name__}:windowed model.spec_fields=[window_size] "
    kept += "megatron.window_size=[8,0] megatron.softmax_scale=0.1"
    left = "train.recompute=full megatron.recompute_method=block"
    train(build(f"{kept} {left} train.steps=1", tmp_path))
    config = build(f"checkpoint.init_from={tmp_path}")
    assert config.megatron == {"window_size": [8, 0], "softmax_scale": 0.1}
