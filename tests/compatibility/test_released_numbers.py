"""A config and a seed give the weights and the losses that they gave in release 0.1."""

import pytest

from launcher.cli.compose import compose_config
from tests.compatibility.release import (
    FIXTURES,
    first_weight_digests,
    recorded,
    same_losses,
    words,
)
from tests.support.configs import losses

pytestmark = pytest.mark.engine

NEW_RUNS, FIRST_WEIGHTS = recorded("new_runs"), recorded("first_weights")


@pytest.mark.parametrize("name", NEW_RUNS)
@pytest.mark.slow_after(4)
@pytest.mark.both_releases
def test_a_new_run_has_the_same_losses(train, tmp_path, name):
    overrides = words(NEW_RUNS[name]["overrides"], FIXTURES / "stored")
    if any(word.startswith("model.moe.aux_loss_coeff") for word in overrides):
        # The changelog's upgrade step.
        overrides = [*overrides, "model.moe.aux_loss_over=micro_batch"]
    train(compose_config([*overrides, f"run_dir={tmp_path}"]))
    assert losses(tmp_path) == same_losses(NEW_RUNS[name]["losses"])


@pytest.mark.parametrize("name", FIRST_WEIGHTS)
@pytest.mark.slow_after(2)
def test_a_seed_gives_the_same_first_weights(train, tmp_path, name):
    overrides = words(FIRST_WEIGHTS[name]["overrides"], FIXTURES / "stored")
    assert first_weight_digests(train, overrides, tmp_path) == FIRST_WEIGHTS[name]["digests"]
