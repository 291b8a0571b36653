"""Naming a rank that is steadily slower than the others."""

import os
import random
import time

import pytest

from launcher.train.ranks.stragglers import STEPS_COMPARED, Work, slow_ranks
from tests.support.configs import small_config


def loss_that_is_slow_on_rank_one(losses, batch):
    time.sleep(0.1 * (os.environ["RANK"] == "1"))
    return losses.sum(), (batch["labels"] != -100).sum()


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(("layout", "named"), [("", ["rank 1"]), ("parallel.pipeline=2", [])])
def test_a_slow_rank_is_named_unless_its_stage_has_other_work(two_ranks, tmp_path, layout, named):
    slow = f"train.loss={__name__}:loss_that_is_slow_on_rank_one train.micro_batch_size=2"
    sizes = f"train.steps={STEPS_COMPARED} train.global_batch_size=4 parallel.nproc=2"
    warnings = two_ranks.train(small_config(tmp_path, *f"{slow} {sizes} {layout}".split()))[
        "warnings"
    ]
    assert [each[:6] for each in warnings if "steadily slower" in each] == named


@pytest.mark.parametrize("seed", range(20))
def test_only_a_rank_that_is_slow_for_its_tokens_in_nearly_every_step_is_found(seed):
    chance = random.Random(seed)

    def steps(pace, tokens=1000, hiccups=0):
        late = chance.sample(range(STEPS_COMPARED), hiccups)
        noise = (
            chance.uniform(0.95, 1.05) * (9 if n in late else 1) for n in range(STEPS_COMPARED)
        )
        return [Work(pace * tokens * each, tokens) for each in noise]

    peers = [steps(1e-3), steps(1e-3), steps(1e-3, tokens=3000), steps(1e-3, hiccups=10)]
    assert slow_ranks(dict(enumerate(peers))) == {}
    assert slow_ranks(dict(enumerate([*peers, steps(1.5e-3)]))) == {4: pytest.approx(1.5, rel=0.1)}
    assert slow_ranks({0: steps(1e-6), 1: steps(5e-6)}) == {}
