import json
import math

import pytest
import torch

from launcher.errors import ConfigError, TrainingError
from launcher.optim import LossScaler, build_optimizer
from tests.optim.formulas import NAMES


def scales(scaler, overflows):
    return [(scaler.update(bool(overflowed)), scaler.scale)[1] for overflowed in overflows]


def test_a_dynamic_scale_halves_on_overflow_and_doubles_after_a_calm_run():
    scaler = LossScaler("auto", initial=8, growth_interval=2)
    assert scales(scaler, [0, 1, 0, 0, 0, 0, 1, 1, 1, 1, 1]) == [8, 4, 4, 8, 8, 16, 8, 4, 2, 1, 1]
    assert scales(LossScaler(8, growth_interval=1), [0, 1, 0]) == [8, 8, 8]


@pytest.mark.parametrize("loss_scale", ["auto", 128])
def test_only_many_overflows_in_a_row_stop_the_run(loss_scale):
    scaler = LossScaler(loss_scale)
    scales(scaler, [1] * 24 + [0] + [1] * 24)
    with pytest.raises(TrainingError, match="25 steps in a row"):
        scaler.update(True)


def test_a_very_high_start_has_time_to_come_down():
    assert scales(LossScaler("auto", initial=2**40), [1] * 30)[-1] == 2**10


def test_a_resumed_scaler_goes_on_alike():
    scaler, resumed, static = (LossScaler(kind, growth_interval=3) for kind in ("auto", "auto", 4))
    scales(scaler, [1, 0, 0])
    for other in (resumed, static):
        other.load_state_dict(json.loads(json.dumps(scaler.state_dict())))
    assert scales(resumed, [0, 0]) == scales(scaler, [0, 0]) == [65536, 65536]
    assert static.scale == 4


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, "dynamic", True])
def test_what_is_no_scale_is_refused(bad):
    with pytest.raises(ConfigError, match="loss_scale"):
        LossScaler(bad)


@pytest.mark.parametrize("name", [*NAMES, "torch"])
def test_scaling_changes_no_result_and_skips_an_overflow(name):
    plain, scaled = (torch.linspace(1, 2, 6).view(2, 3).requires_grad_() for _ in range(2))
    first, second = (
        torch.optim.Adam([weight])
        if name == "torch"
        else build_optimizer([("w", weight)], {"name": name, "lr": 0.1, "clip_grad": 1})
        for weight in (plain, scaled)
    )
    scaler = LossScaler()
    for overflow in (False, True, False):
        first.zero_grad()
        second.zero_grad()
        (scaled.square().sum() * scaler.scale * (math.inf if overflow else 1)).backward()
        assert scaler.step(second) is not overflow
        if not overflow:
            plain.square().sum().backward()
            first.step()
    assert torch.equal(plain, scaled) and scaler.scale == 32768
