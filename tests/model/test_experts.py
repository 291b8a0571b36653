"""The rows that are added to the experts' tokens in 16 bits on CPU change nothing."""

import pytest
import torch

from tests.support import probes
from tests.support.configs import small_config

pytestmark = pytest.mark.engine

IDS = torch.randint(0, 256, (2, 300), generator=torch.Generator().manual_seed(0))


def gradients_with_and_without_added_rows(config, rank):
    from unittest import mock

    from launcher.model import experts
    from launcher.train.local_model import LocalModel
    from launcher.train.passes import Passes

    state = LocalModel(config, rank)
    passes = Passes(state)

    def gradients():
        passes.train([probes.plain_batch(IDS, labels=IDS.roll(-1))], 1, 1.0)
        return [shard.slot.grad.clone() for shard in state.shards]

    def as_they_are(counts):
        return counts, torch.arange(sum(counts))

    with mock.patch.object(experts, "_rounded_up", side_effect=as_they_are) as unrounded:
        without = gradients()
    assert unrounded.called
    return gradients(), without


def test_the_gradients_are_those_without_them(one_rank):
    settings = "model.moe.num_experts=5 model.bias=true model.num_layers=1 dataset.seq_length=300"
    config = small_config(None, "train.precision=bf16", *settings.split())
    ((padded, plain),) = one_rank.call(gradients_with_and_without_added_rows, config)
    for found, expected in zip(padded, plain, strict=True):
        # bf16 keeps 8 bits, and a longer sum may round the other way.
        assert (found - expected).norm() <= 2**-7 * expected.norm()
