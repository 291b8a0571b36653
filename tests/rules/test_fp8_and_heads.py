"""What fp8 and all_to_all refuse, and that their advice works."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from launcher.errors import ConfigError
from tests.support.configs import small_config

FP8, ALL_TO_ALL = "train.precision=fp8", "parallel.context_algorithm=all_to_all"


def refusal(*overrides):
    try:
        small_config(None, *overrides)
    except ConfigError as error:
        return "\n".join(error.problems)
    return ""


def test_fp8_names_the_width_and_the_nearest_that_work():
    assert refusal(FP8, "model.ffn_hidden_size=112", "parallel.tensor=2") == (
        "train.precision: fp8 needs widths that are multiples of 16 on each tensor rank, and "
        "linear_fc2's input has 56. Use model.ffn_hidden_size=96 or 128; or parallel.tensor=1; "
        "or train.precision=bf16."
    )


@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {
            "model.hidden_size": st.integers(1, 80),
            "model.head_size": st.sampled_from([6, 10, 16]),
            "model.ffn_hidden_size": st.sampled_from([10, 40, 64]),
            "parallel.tensor": st.sampled_from([1, 2]),
        }
    )
)
@example({"model.moe.num_experts": 2, "model.moe.ffn_hidden_size": 40})
@example({"model.latent_attention.key_value_rank": 20, "model.head_size": 32})
@example({"model.latent_attention.key_value_rank": 24})
@example(
    {
        "model.latent_attention.key_value_rank": 24,
        "model.latent_attention.rope_head_size": 8,
        "model.latent_attention.value_head_size": 6,
        "model.head_size": 12,
    }
)
@example({"model.layer_types": "[linear,full]", "parallel.tensor": 2})
def test_the_advised_widths_are_accepted(values):
    overrides = [FP8, *(f"{key}={value}" for key, value in values.items())]
    advice = re.findall(r"(model\.[\w.]+)=(\d+)(?: or (\d+))?", refusal(*overrides))
    for pick in (min, max):
        chosen = [f"{key}={pick(map(int, filter(None, near)))}" for key, *near in advice]
        assert refusal(*overrides, *chosen) == ""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.context=8", "does not divide model.num_heads (4). Use all_gather, or "),
        ("parallel.context=4 parallel.tensor=2", "2 head(s) per tensor-parallel rank"),
        (
            "parallel.context=2 model.layer_types=[linear,full] model.delta_net.num_key_heads=1",
            "the delta net",
        ),
    ],
)
def test_what_all_to_all_cannot_do(overrides, message):
    assert message in refusal(ALL_TO_ALL, *overrides.split())


def test_all_to_all_without_context_ranks_is_named():
    assert any("context_algorithm" in line for line in small_config(None, ALL_TO_ALL).warnings)
