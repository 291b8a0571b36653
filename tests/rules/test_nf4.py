"""What a base in four bits is refused with, before a rank starts."""

import sys

import pytest

from launcher.errors import UserError
from launcher.launch.preflight import prepare_inputs
from launcher.planning.plan import make_plan
from tests.support.configs import small_config
from tests.weights.huggingface.models import save_model
from tests.weights.huggingface.runs import pretrained_config

NF4 = ("finetune.name=lora", "finetune.lora.base_precision=nf4")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.precision=fp8", "fp8 would round the weights again"),
        ("model.spec=tests.support.users_layers:spec", "which model.spec replaces"),
        ("finetune.lora.base_precision=int8", "nf4"),
        ("finetune.name=sft", "finetune.lora"),
        ("parallel.tensor=2", "cannot split the 64 inputs of linear_proj"),
        (
            "parallel.tensor=4 model.hidden_size=256 model.moe.num_experts=2 "
            "model.moe.ffn_hidden_size=128",
            "the 128 inputs of experts.linear_fc2 into whole blocks. Use parallel.tensor=2",
        ),
    ],
)
def test_what_would_give_other_weights_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        small_config(None, *NF4, *overrides.split())


def test_transformers_own_layers_are_refused(tmp_path):
    save_model(tmp_path, "qwen3")
    with pytest.raises(UserError, match="nf4 needs the built-in layers, but this model runs on"):
        pretrained_config(None, tmp_path, *NF4, "model.implementation=transformers")


def test_a_missing_package_is_named_by_the_plan_and_stops_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    config = small_config(None, *NF4)
    assert any("pip install bitsandbytes" in each for each in make_plan(config, "cpu").warnings)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        prepare_inputs(config)
