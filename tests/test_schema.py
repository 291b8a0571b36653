import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pydantic import ValidationError

from launcher import Config
from launcher.errors import ConfigError

SFT = "finetune.name=sft"


def build(settings):
    return Config(**OmegaConf.to_container(OmegaConf.from_dotlist(settings.split())))


def problems(settings):
    with pytest.raises(ConfigError) as caught:
        build(settings)
    return caught.value.problems


def value(config, key):
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def test_all_problems_come_at_once_with_full_keys():
    found = problems(
        "learnig_rate=1 optimizer.name=adamw optimizer.ema_decay=0.9 train.stpes=3 "
        "parallel.tensor=3 megatron.rotary_interleave=true"
    )
    by_key = dict(line.split(": ", 1) for line in found)
    assert "optimizer.lr?" in by_key.pop("learnig_rate")
    assert "fused_ema_adamw" in by_key.pop("optimizer.ema_decay")
    assert "train.steps?" in by_key.pop("train.stpes")
    assert "Use 2 or 4" in by_key.pop("parallel.tensor")
    assert "megatron.rotary_interleaved?" in by_key.pop("megatron.rotary_interleave")
    assert not by_key


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("optimizer.name=adam", "optimizer.name: .*lars.*Did you mean adamw"),
        ("optimizer.name=fused_ema_adamw optimizer.ema_decay=1.5", "optimizer.ema_decay"),
        ("optimizer.name=fused_ema_adamw optimizer.ema_decay=.nan", "optimizer.ema_decay"),
        ("optimizer.name=rmsprop optimizer.base_decay_exponent=-2", r".*1 - 2\^-2 \* 16"),
        ("train.steps=true", "train.steps"),
        ("train.steps=3 train.epochs=1", "train.epochs"),
        ("train.initial_loss_scale=8", "train.initial_loss_scale"),
        ("train.loss=nothing", "train.loss: write it as"),
        (
            "train.micro_batch_size=3 train.global_batch_size=16",
            "train.global_batch_size: 16 .* Use 15 or 18",
        ),
        (
            "parallel.nproc=3 train.global_batch_size=16",
            "train.global_batch_size: 16 .* Use 15 or 18",
        ),
        ("parallel.nproc=3 parallel.tensor=2", "parallel.nproc: .* Use 2 or 4"),
        ("parallel.pipeline=3", "parallel.pipeline: .* Use 2 or 4"),
        ("parallel.pipeline=2 parallel.layers_per_stage=[1,2]", "parallel.layers_per_stage"),
        ("parallel.pipeline=2 parallel.virtual_pipeline=3", "parallel.virtual_pipeline: .* Use 2"),
        ("parallel.virtual_pipeline=2", "parallel.virtual_pipeline"),
        ("parallel.sequence=true", "parallel.sequence"),
        ("parallel.context=2 dataset.seq_length=30", "dataset.seq_length: .* Use 28 or 32"),
        ("parallel.expert=2", "parallel.expert: the model has no experts"),
        ("parallel.expert=2 model.moe.num_experts=3", "parallel.expert: .* Use 1 or 3"),
        ("parallel.overlap_param_gather=true", "parallel.overlap_param_gather"),
        ("parallel.node_rank=1", "parallel.node_rank"),
        ("model.num_heads=5", "model.hidden_size: .* Use 60 or 65"),
        ("model.num_query_groups=3", "model.num_heads: .* Use 3 or 6"),
        ("model.head_size=7", "model.head_size: RoPE would rotate"),
        ("model.position_embedding=learned model.rope_theta=5", "model.rope_theta"),
        ("model.max_positions=32 dataset.seq_length=64", "dataset.seq_length: 64 exceeds"),
        ("model.name=hf", "model.path"),
        ("checkpoint.init_from=/no/such/run", "checkpoint.init_from: .* no such folder"),
        ("checkpoint.init_weights=ema", "checkpoint.init_weights"),
        ("checkpoint.allow_changes=[train.sed]", ".*Did you mean train.seed"),
        ("dataset.name=files", "dataset.path"),
        ("dataset.path=a.txt", "dataset.path: .* dataset=files"),
        ("dataset.name=files dataset.path=[a,b] dataset.weights=[1]", "dataset.weights"),
        ("dataset.name=files dataset.path=a dataset.val_path=b dataset.split=[9,1,0]", ".*split"),
        ("finetune.lora.rank=4", "finetune.lora: it needs finetune=lora"),
        (f"{SFT} dataset.neat_pack=true dataset.pack=false", "dataset.pack: dataset.neat_pack"),
        (f"{SFT} dataset.pad_to_multiple_of=16", "dataset.pad_to_multiple_of"),
        (f"{SFT} dataset.no_shuffle=true finetune.full_shuffle_instruction_dataset=true", "fine"),
        ("megatron.hidden_size=8", "megatron.hidden_size: set model.hidden_size"),
        ("megatron.fp8=hybrid", "megatron.fp8: the built-in layers"),
        ("megatron.rotary_interleaved=maybe", "megatron.rotary_interleaved: 'maybe' is not a bool"),
        ("megatron.moe_z_loss_coeff=0.1", "megatron.moe_z_loss_coeff: the model has no experts"),
        ("megatron.recompute_num_layers=2", ".*needs train.recompute=full"),
        ("megatron.apply_residual_connection_post_layernorm=true", ".*the built-in layers"),
        ("model.moe.num_experts=2 megatron.moe_router_load_balancing_type=global_aux_loss", "meg"),
        ("schedule.name=stepped schedule.values=[0.1,0.01] optimizer.lr=3", "optimizer.lr"),
        ("plugins=[no_such_plugin]", "plugins: importing no_such_plugin failed"),
        ("env.A-B=1", "env: 'A-B'"),
        ("run_dir=off", "run_dir: .* is not a path"),
    ],
)
def test_what_cannot_take_effect_is_refused(settings, problem):
    (found,) = problems(settings)
    assert re.match(problem, found), found


@pytest.mark.parametrize(
    "setting",
    [
        "finetune.no_cut_token=true",
        "finetune.cut_max_seqlen=true",
        "finetune.full_shuffle_instruction_dataset=true",
        "finetune.dataset_additional_keys=[weight]",
        "finetune.no_pad_to_seq_lengths=true",
        "dataset.pack=true",
        "dataset.neat_pack=true",
        "dataset.padded_samples=true",
        "dataset.enable_thinking=false",
    ],
)
def test_conversation_options_need_sft(setting):
    (found,) = problems(setting)
    assert found.startswith(setting.split("=")[0]) and "finetune=sft" in found
    assert build(f"{SFT} {setting}") != build(SFT)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("finetune.no_pad_to_seq_lengths=true", "finetune.variable_seq_lengths"),
        ("finetune.no_cut_token=true", "finetune.variable_seq_lengths"),
        ("finetune.variable_seq_lengths=true", "finetune.variable_seq_lengths"),
        ("dataset.neat_pack=true parallel.context=2", "finetune.variable_seq_lengths"),
        ("dataset.neat_pack=true", "dataset.pack"),
        ("dataset.neat_pack=true", "dataset.reset_attention_mask"),
        ("dataset.neat_pack=true", "dataset.reset_position_ids"),
        ("model.moe.num_experts=2 parallel.tensor=2", "parallel.sequence"),
    ],
)
def test_keys_imply_others(settings, key):
    assert (value(build(SFT), key), value(build(f"{SFT} {settings}"), key)) == (False, True)


@pytest.mark.parametrize(
    ("settings", "loser"),
    [
        ("finetune.no_pad_to_seq_lengths=true", "logging.log_throughput"),
        ("finetune.no_cut_token=true", "finetune.cut_max_seqlen"),
    ],
)
def test_a_switch_that_loses_is_turned_off_with_a_warning(settings, loser):
    config = build(f"{SFT} {settings} {loser}=true")
    assert value(config, loser) is False
    assert loser in config.warnings[0]


@pytest.mark.parametrize(("text", "mode"), [("TRUE", True), ("False", False), ("NoNe", None)])
def test_enable_thinking_in_any_letter_case(text, mode):
    config = Config(finetune={"name": "sft"}, dataset={"enable_thinking": text})
    assert config.dataset.enable_thinking is mode


@pytest.mark.parametrize(
    "settings",
    [
        "megatron.fp32_residual_connection=true",
        "train.recompute=full megatron.recompute_num_layers=3",
        f"{SFT} model.moe.num_experts=2 train.recompute=full megatron.recompute_method=block",
        "parallel.pipeline=2 parallel.virtual_pipeline=2 megatron.overlap_p2p_comm=true "
        "megatron.deallocate_pipeline_outputs=true",
    ],
)
def test_what_the_old_release_gets_wrong_is_refused_there_alone(settings, monkeypatch):
    monkeypatch.setattr("launcher.releases.megatron_release", lambda: (0, 18))
    assert build(settings).megatron
    monkeypatch.setattr("launcher.releases.megatron_release", lambda: (0, 16))
    assert "gets this wrong before 0.1" in problems(settings)[0]


def test_epochs_win_over_the_default_steps():
    train = build("train.epochs=2").train
    assert (train.steps, train.epochs) == (None, 2)


def test_a_config_is_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Config().train.steps = 3


CHOICES = [
    *(SFT, "finetune.name=lora", "dataset.neat_pack=true", "finetune.no_cut_token=true"),
    *("finetune.cut_max_seqlen=true", "finetune.no_pad_to_seq_lengths=true", "train.epochs=1.5"),
    *("logging.log_throughput=true", "optimizer.name=lars", "optimizer.lr_scale=0.5", "env.A=1"),
    *("parallel.tensor=2", "parallel.pipeline=2", "parallel.virtual_pipeline=2", "model.bias=true"),
    *("parallel.context=2", "model.moe.num_experts=4", "model.position_embedding=learned"),
    *("schedule.name=wsd", "train.precision=fp16", "parallel.nnodes=2", "optimizer.lr=2e-5"),
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(CHOICES), max_size=6))
def test_any_config_is_refused_or_validates_to_itself(choices):
    try:
        config = build(" ".join(choices))
    except ConfigError as error:
        assert all(re.match(r"\w+\.\w+: ", line) for line in error.problems)
        return
    assert Config(**yaml.safe_load(yaml.safe_dump(config.model_dump(mode="json")))) == config
    rows_at_once = config.train.micro_batch_size * config.parallel.data_parallel
    assert config.train.global_batch_size % rows_at_once == 0
