import json
import math
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from launcher.errors import ConfigError
from launcher.optim import build_schedule
from launcher.options.schedule import parse_schedule

# Computed with Graphcore's schedules on TensorFlow 2.13, under Graphcore's names.
REFERENCE = json.loads((Path(__file__).parent / "reference" / "schedules.json").read_text())
OUR_KEYS = {
    "epochs_to_total_decay": "decay_epochs",
    "end_learning_rate_ratio": "final_lr_ratio",
    "boundaries": "boundary_epochs",
}


def rates(total_steps, **options):
    schedule = build_schedule(options, lr=1.0, total_steps=total_steps, steps_per_epoch=2.5)
    return [schedule(step) for step in range(total_steps)]


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["schedule"])
def test_the_reference_values(case):
    options = {OUR_KEYS.get(key, key): value for key, value in case["params"].items()}
    lr = options.pop("initial_learning_rate", 1.0)
    options |= {"name": case["schedule"], "staircase": case["staircase"], **(case["warmup"] or {})}
    schedule = build_schedule(
        options | {"scale_by_batch": case["schedule"] != "stepped"},
        lr=lr,
        total_steps=18,
        steps_per_epoch=REFERENCE["steps_per_epoch"],
        global_batch_size=REFERENCE["global_batch_size"],
    )
    assert [schedule(step) for step in range(18)] == pytest.approx(case["lr"], abs=2e-8)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(["cosine", "polynomial", "wsd"]),
    total=st.integers(3, 400),
    mode=st.sampled_from(["shift", "mask", None]),
    final=st.sampled_from([0.0, 0.1]),
)
def test_without_a_length_the_decay_ends_on_the_last_step(name, total, mode, final):
    found = rates(total, name=name, warmup_mode=mode, final_lr=final)
    assert found[-1] == pytest.approx(final, abs=1e-12) and found[-2] > final + 1e-9
    assert all(earlier >= later for earlier, later in pairwise(found[total * 3 // 100 :]))
    assert max(found) == 1 or mode == "mask"


@pytest.mark.parametrize("name", ["cosine", "polynomial", "wsd", "stepped", "const"])
def test_a_run_of_one_step_gets_the_full_rate(name):
    assert rates(1, name=name, warmup_mode="shift") == [1.0]


@pytest.mark.parametrize(("total", "warmup"), [(10, 0), (100, 3), (100_000, 3000)])
def test_the_default_warmup_is_a_small_share_of_the_run(total, warmup):
    assert rates(total, name="const", warmup_mode="shift").index(1.0) == warmup


def test_a_warmup_fraction_is_not_lost_to_rounding():
    assert rates(100, name="const", warmup_fraction=0.29).index(1.0) == 29


def test_linear_decay_to_an_absolute_rate():
    found = rates(7, name="polynomial", warmup_steps=1, decay_steps=4, final_lr=0.2)
    assert found == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2])


@pytest.mark.parametrize(
    ("shape", "at_a_quarter"),
    [("linear", 0.75), ("cosine", 0.853553), ("exponential", 0.681793), ("minus_sqrt", 0.5)],
)
def test_wsd_holds_and_then_decays(shape, at_a_quarter):
    found = rates(20, name="wsd", decay_shape=shape)
    assert found[:16] == [1] * 16
    assert (found[16], found[19]) == pytest.approx((at_a_quarter, 0), abs=1e-6)


def test_wsd_can_be_pinned_so_that_a_longer_run_keeps_it():
    assert rates(6, name="wsd", stable_steps=1, decay_steps=2) == [1, 1, 0.5, 0, 0, 0]
    assert rates(4, name="wsd", stable_steps=1) == [1, 1, 0.5, 0]
    assert rates(4, name="wsd", decay_fraction=0.5) == [1, 1, 0.5, 0]


def test_stepped_falls_tenfold_by_default():
    assert rates(8, name="stepped") == pytest.approx([1] * 4 + [0.1] * 2 + [0.01] * 2)
    assert rates(3, name="stepped", boundaries=[0], factors=[0.5, 0.25]) == [0.5, 0.25, 0.25]


def test_staircase_with_epochs_that_end_inside_a_step():
    smooth, stairs = rates(9, name="cosine"), rates(9, name="cosine", staircase=True)
    assert stairs == [smooth[step] for step in (0, 0, 0, 3, 3, 5, 5, 5, 8)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "cosin"}, "Did you mean cosine"),
        ({"warmup_steps": 1, "warmup_epochs": 1}, "warmup_steps and warmup_epochs"),
        ({"final_lr": 0, "final_lr_ratio": 0.1}, "final_lr and final_lr_ratio"),
        ({"warmup_mode": False, "warmup_steps": 3}, "warmup_mode is none"),
        ({"name": "const", "decay_steps": 3}, "decay_steps"),
        ({"name": "stepped", "boundaries": [2, 2]}, "must rise"),
        ({"name": "stepped", "boundaries": [2], "values": [1]}, "need 2 values"),
        ({"decay_epochs": math.nan}, "decay_epochs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        parse_schedule(options)


def test_what_does_not_fit_the_run_is_refused():
    with pytest.raises(ConfigError, match="warmup_epochs: needs steps_per_epoch"):
        build_schedule({"warmup_epochs": 1}, lr=1, total_steps=9)
    with pytest.raises(ConfigError, match="final_lr: 2 is above the peak"):
        build_schedule({"final_lr": 2}, lr=1, total_steps=9)
    assert parse_schedule({"name": "stepped", "values": [1]}).rate_problems(1, 2, 1)
