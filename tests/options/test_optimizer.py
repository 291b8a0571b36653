from pathlib import Path
from typing import Literal

import pytest
import yaml
from pydantic import ValidationError

from launcher.options.optimizer import (
    OptimizerOptions,
    optimizer_names,
    optimizer_options_class,
    parse_optimizer,
    register_optimizer,
)

CONF = Path(__file__).parents[2] / "conf" / "optimizer"
NAMES = ["adamw", "fused_ema_adamw", "sgd", "lars", "rmsprop", "muon"]


def shipped(name):
    return parse_optimizer(yaml.safe_load((CONF / f"{name}.yaml").read_text()))


@pytest.mark.parametrize("text", ["2e-5", "2.0e-5", "0.00002"])
def test_a_rate_is_the_same_float_however_it_is_written(text):
    assert parse_optimizer(yaml.safe_load(f"lr: {text}")).lr == 2e-5


@pytest.mark.parametrize("text", ["1e-4x", ".nan", "nan", ".inf", "true", "-1", "null", "[1]"])
def test_what_is_no_rate_gets_one_error(text):
    with pytest.raises(ValidationError) as caught:
        parse_optimizer(yaml.safe_load(f"lr: {text}"))
    assert [error["loc"] for error in caught.value.errors()] == [("lr",)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"name": "adam"}, "adamw, fused_ema_adamw, sgd, lars, rmsprop.*Did you mean adamw"),
        ({"name": ["sgd"]}, "unknown optimizer"),
        ({"name": "adamw", "ema_decay": 0.9}, "ema_decay"),
        ({"name": "fused_ema_adamw", "ema_decay": 1.01}, "ema_decay"),
        ({"name": "fused_ema_adamw", "ema_decay": -0.1}, "ema_decay"),
        ({"name": "fused_ema_adamw", "ema_decay": float("nan")}, "ema_decay"),
        ({"name": "sgd", "ema_decay": 1.01}, "ema_decay"),
        ({"name": "sgd", "ema_warmup": False}, "needs optimizer.ema_decay"),
        ({"name": "muon", "coefficients": "quintic", "ns_steps": 4}, "a multiple of 5"),
        ({"name": "muon", "ns_steps": 0}, "ns_steps"),
        ({"betas": [0.9]}, "betas"),
        ({"betas": [0.9, 1]}, "betas"),
        ({"name": "sgd", "momentum": 0, "nesterov": True}, "nesterov needs a momentum"),
        ({"exclude_from_weight_decay": ["*.bias"]}, "not a regular expression"),
        ({"name": "rmsprop", "groups": [{"match": "a", "weight_decay": 1}]}, "no weight_decay"),
    ],
)
def test_bad_options_are_refused(values, message):
    with pytest.raises(ValidationError, match=message):
        parse_optimizer(values)


def test_rmsprop_shows_the_arithmetic_of_a_bad_rho():
    options = parse_optimizer({"name": "rmsprop", "base_decay_exponent": -4})
    assert options.batch_problems(16) == []
    [problem] = options.batch_problems(32)
    assert "1 - 2^-4 * 32" in problem and "= -1" in problem and "Use -5 or less" in problem
    assert parse_optimizer({"name": "rmsprop", "base_decay_exponent": -60}).batch_problems(1)


@pytest.mark.parametrize("name", NAMES)
def test_the_file_clips_and_the_schema_does_not(name):
    assert name in optimizer_names()
    assert shipped(name).clip_grad == 1 and parse_optimizer({"name": name}).clip_grad is None
    assert parse_optimizer(shipped(name).model_dump(mode="json")) == shipped(name)
    assert all(field.description for field in optimizer_options_class(name).model_fields.values())
    assert shipped(name).has_ema == (name == "fused_ema_adamw")


@pytest.mark.parametrize("name", ["adamw", "fused_ema_adamw"])
def test_the_adamw_files_exempt_biases_and_norm_weights(name):
    assert not shipped(name).is_decayed("final_layernorm.weight", full_ndim=1)
    assert shipped(name).is_decayed("linear_fc1.weight", full_ndim=2)


@pytest.mark.parametrize("name", NAMES)
def test_auto_rates_fall_with_width_and_are_lowest_for_pretrained_weights(name):
    rate = shipped(name).auto_lr
    assert rate("new", 64) > rate("new", 576) > rate("new", 4096) > 0
    assert rate("pretrained", 576) < rate("lora", 576) < rate("new", 576)


def test_a_plugin_cannot_take_a_name_or_leave_out_its_algorithm():
    class Clash(OptimizerOptions):
        name: Literal["sgd"] = "sgd"

    with pytest.raises(TypeError, match="needs algorithm"):
        register_optimizer(Clash)
    Clash.algorithm = "a:B"
    with pytest.raises(ValueError, match="'sgd' is taken"):
        register_optimizer(Clash)


@pytest.mark.parametrize("values", [{"ema_decay": 0.9}, {"ema_warmup": False}], ids=str)
def test_a_plugin_with_its_own_average_refuses_the_keys_that_it_would_ignore(values):
    class OwnAverage(OptimizerOptions):
        name: Literal["own_average"] = "own_average"

        def state_keys(self):
            return ("ema_params",)

    assert OwnAverage().has_ema
    with pytest.raises(ValidationError, match=f"{next(iter(values))}: own_average keeps its own"):
        OwnAverage(**values)
