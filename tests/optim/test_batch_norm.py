import copy
import math

import pytest
import torch
from torch import nn

from launcher.errors import ConfigError
from launcher.optim import build_optimizer, pool_batch_norm
from tests.support.configs import small_config


def pooled(layer, **keywords):
    optimizer = build_optimizer(layer.named_parameters(), {"name": "sgd", "weight_decay": 0.5})
    return optimizer, pool_batch_norm(layer, optimizer, **keywords)


def statistics(layer):
    return layer.running_mean.item(), layer.running_var.item()


def test_micro_batches_pool_and_move_once_a_step():
    layer = nn.BatchNorm1d(1)
    optimizer, _ = pooled(layer)
    for batch in ([[0.0], [2.0]], [[4.0], [6.0]]):
        output = layer(torch.tensor(batch))
        assert output.flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
        output.sum().backward()
    assert statistics(layer) == (0, 1)
    for _ in range(2):
        optimizer.step()
        assert statistics(layer) == pytest.approx((0.03, 0.99 + 0.2 / 3))
        assert layer.num_batches_tracked == 1


def replica(config, rank):
    layer = nn.BatchNorm1d(1)
    optimizer, _ = pooled(layer)
    layer(torch.tensor([[0.0], [2.0]]) + 4 * rank.index).sum().backward()
    optimizer.step()
    return statistics(layer)


@pytest.mark.engine
def test_two_replicas_pool(two_ranks, tmp_path):
    first, second = two_ranks.call(replica, small_config(tmp_path, "parallel.nproc=2"))
    assert first == second == pytest.approx((0.03, 1.0567), abs=5e-5)


def test_uneven_micro_batches_equal_torchs_one_batch():
    torch.manual_seed(0)
    images = torch.randn(7, 3, 4, 4) + 100
    layer, whole = nn.BatchNorm2d(3), nn.BatchNorm2d(3, momentum=0.25)
    optimizer = torch.optim.SGD(layer.parameters())
    pool_batch_norm(layer, optimizer, momentum=0.75)
    for batch in images.split(5):
        layer(batch)
    layer.eval()(images * 9)
    optimizer.step()
    whole(images)
    torch.testing.assert_close(layer.state_dict(), whole.state_dict())
    torch.testing.assert_close(layer(images), whole.eval()(images))


@pytest.mark.parametrize(("value", "loss_scale"), [(math.nan, 1), (5.0, math.inf)])
def test_an_overflow_leaves_the_statistics(value, loss_scale):
    layer = nn.BatchNorm1d(1)
    optimizer, _ = pooled(layer)
    (layer(torch.tensor([[0.0], [value]])).sum() * loss_scale).backward()
    optimizer.step()
    assert statistics(layer) == (0, 1)


def test_a_copy_or_a_released_layer_is_torchs_again():
    layer = nn.BatchNorm1d(1)
    optimizer, pool = pooled(layer)
    with pytest.raises(ConfigError, match="pooled already"):
        pool_batch_norm(layer, optimizer)
    other = copy.deepcopy(layer)
    pool.remove()
    for each in (layer, other):
        each(torch.tensor([[0.0], [2.0]]))
        assert statistics(each) == pytest.approx((0.1, 1.1))
        pooled(each)
