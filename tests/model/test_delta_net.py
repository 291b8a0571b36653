"""The delta net in a model. tests/families compares it with transformers."""

import statistics

import pytest
import torch

from launcher.devices.kernels import delta_rule
from launcher.errors import UserError
from launcher.families.blocks import delta_net
from launcher.planning.activation_memory import keeping_for, layer_activations
from launcher.weights.seeded import draw
from tests.planning.test_memory import saved_by_second_layer
from tests.support.configs import losses, small_config
from tests.train.test_layouts import EMA, PACKED, SEQUENCE, assert_same_training
from tests.train.test_layouts import run as run

DELTA_NET = (
    "model.num_layers=2 model.layer_types=[linear] model.delta_net.num_key_heads=2 "
    "model.delta_net.num_value_heads=4 model.delta_net.value_head_size=24"
)
LORA = "finetune.name=lora finetune.lora.also_train=[norms]"
FIRST = "decoder.layers.0.self_attention"


def config_with(folder, overrides=""):
    return small_config(folder, *f"{DELTA_NET} {overrides}".split())


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        (EMA, "parallel.tensor=2"),
        (EMA, "parallel.pipeline=2 train.recompute=full"),
        (PACKED, f"{SEQUENCE} train.recompute=selective"),
        (f"{PACKED} {LORA}", f"{SEQUENCE} train.recompute=selective"),
    ],
)
def test_a_layout_trains_as_one_rank_does(run, settings, layout):
    assert_same_training(run(f"{DELTA_NET} {settings} {layout}"), run(f"{DELTA_NET} {settings}"))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-2), ("fp16", 2e-2)])
def test_16_bits_stay_near_fp32(run, precision, tolerance):
    found = run(f"{DELTA_NET} {EMA} train.precision={precision}")
    assert losses(found) == pytest.approx(losses(run(f"{DELTA_NET} {EMA}")), abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    ["", "train.precision=bf16", "finetune.name=lora", SEQUENCE, "train.recompute=selective"],
)
def test_it_keeps_what_the_plan_says(two_ranks, tmp_path, overrides):
    config = config_with(tmp_path, f"parallel.nproc=2 dataset.seq_length=128 {overrides}")
    keeping = keeping_for(config, "cpu", 2 if "bf16" in overrides else 4)
    parts = layer_activations(config, config.description.layers[1], keeping)
    if config.train.recompute == "selective":
        del parts["attention core"]
    saved = statistics.mean(two_ranks.call(saved_by_second_layer, config)) / (2 * 128)
    assert sum(parts.values()) == pytest.approx(saved, rel=0.05)


def test_the_plan_knows_the_kernels_sizes():
    assert (delta_net.CHUNK, delta_net.SPAN) == (delta_rule.CHUNK, delta_rule.SPAN)


def test_context_ranks_must_divide_a_tensor_ranks_key_heads(tmp_path):
    with pytest.raises(
        UserError, match=r"parallel\.context: 2 does not divide the delta net's 1 key"
    ):
        config_with(tmp_path, "parallel.context=2 parallel.tensor=2")


def test_tensor_ranks_must_divide_the_key_heads(tmp_path):
    with pytest.raises(UserError, match=r"4 does not divide .*delta_net\.num_key_heads \(2\)"):
        config_with(tmp_path, "parallel.tensor=4")


def test_the_heads_start_with_different_rates_of_decay(tmp_path):
    rates = draw(config_with(tmp_path).description.tensors[f"{FIRST}.A_log"], seed=1).exp()
    assert torch.all((rates >= 1) & (rates <= 16)) and len(rates.unique()) == len(rates)


@pytest.mark.parametrize(
    ("target", "adapted"), [("linear_qkv", "in_proj"), ("linear_proj", "out_proj")]
)
def test_lora_knows_its_projections_by_attentions_names(tmp_path, target, adapted):
    config = config_with(tmp_path, f"finetune.name=lora finetune.lora.targets=[{target}]")
    names = [name for name in config.description.tensors if name.startswith(FIRST)]
    assert [name for name in names if "lora_a" in name] == [f"{FIRST}.{adapted}.lora_a"]
