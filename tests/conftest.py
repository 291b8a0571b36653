import gc
import logging
import os
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.ranks import RankPool
from tests.support.store import _store_server, store  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and OpenMP's threads spin while they wait for one.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        choices=["even", "odd"],
        help="of a `both_releases` test with several slow cases, run every second one",
    )


def pytest_collection():
    # The test modules import torch, Megatron and transformers, which leaves little to collect.
    gc.disable()


def pytest_configure():
    # A command inherits a signal that is ignored, as under nohup, but not one that is handled.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # With more ranks than cores, gloo's socket thread interrupts the holder of a lock and then
    # spins on that lock. Batch threads interrupt nobody, and every rank inherits the policy.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Turns `slow_after` into `slow` and applies `--share`, before `-m` selects."""
    cases_seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            cases_seen[_test_of(item)] += 1
            if cases_seen[_test_of(item)] > marker.args[0]:
                item.add_marker(pytest.mark.slow)
    if share := config.getoption("share"):
        others = _other_releases_share(items, share)
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def _test_of(item):
    return item.nodeid.partition("[")[0]


def _other_releases_share(items, share):
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and item.get_closest_marker("both_releases"):
            cases[_test_of(item)].append(item)
    first = {"even": 1, "odd": 0}[share]
    return {item for each in cases.values() if len(each) > 1 for item in each[first::2]}


def pytest_collection_finish():
    # Imported by PEFT first, bitsandbytes would ask the hub for a kernel.
    if "torch" in sys.modules and find_spec("bitsandbytes"):
        from launcher.devices.kernels.nf4 import library

        library()
    # Otherwise each full collection looks through all that the test modules imported.
    gc.freeze()
    gc.enable()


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
    # A library may have lowered it, and caplog would then hear every other library.
    logging.getLogger().setLevel(logging.WARNING)
    yield
    logger.setLevel(level)
    logger.handlers[:] = handlers
    # Or pytest would add its own handler for the next test, and caplog would hear all twice.
    logger.propagate = True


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
