import logging
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.ranks import RankPool

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_data_cache():
    """Tests leave the user's data cache alone, but share the models already downloaded."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    with tempfile.TemporaryDirectory() as cache, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", cache)
        yield


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process sets logging up, which must not reach the next test."""
    logger = logging.getLogger("launcher")
    level, handlers = logger.level, list(logger.handlers)
    logger.propagate = True
    yield
    logger.setLevel(level)
    logger.handlers[:] = handlers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def _pool(size, device="cpu"):
    @pytest.fixture(scope="session")
    def pool():
        ranks = RankPool(size, device)
        yield ranks
        ranks.close()

    return pool


one_rank, two_ranks, four_ranks = _pool(1), _pool(2), _pool(4)
one_npu, two_npus = _pool(1, "npu"), _pool(2, "npu")


@pytest.fixture(scope="session")
def train(one_rank, two_ranks, four_ranks):
    """Trains a config on as many ranks as it needs."""
    pools = {1: one_rank, 2: two_ranks, 4: four_ranks}
    return lambda config: pools[config.parallel.world_size].train(config)


@pytest.fixture(scope="session")
def train_on_npu(one_npu, two_npus):
    """The same on the stand-in NPU, for a config with train.device=npu."""
    return lambda config: {1: one_npu, 2: two_npus}[config.parallel.world_size].train(config)
