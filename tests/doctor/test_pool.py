"""An exception, a crash or a hang is told apart, and costs only its own check."""

from contextlib import closing
from pathlib import Path

import psutil
import pytest

from launcher.doctor.pool import RankPool, RanksHungError
from launcher.doctor.results import CheckFailedError

VARIABLES = {"PYTHONPATH": str(Path(__file__).parents[2])}


def request(probe, *arguments):
    flags = {"as_rank": False, "plain_torch": False}
    return {"probe": f"tests.doctor.probes:{probe}", "values": {}, "arguments": arguments} | flags


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("raise", CheckFailedError, "rank 1: ValueError: no such shape\n.*in misbehave"),
        ("crash", CheckFailedError, r"rank 1 died \(Aborted\).*last words.*in misbehave"),
        ("hang", RanksHungError, "no answer from rank 1 within 2 s.*in misbehave"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_explained_and_new_processes_take_over(tmp_path, how, error, message):
    with closing(RankPool(tmp_path, VARIABLES, timeout_seconds=120)) as pool:
        first = pool.call(2, request("process_id"))
        assert pool.call(1, request("process_id")) == first[:1]
        pool.timeout_seconds = 2 if how == "hang" else 120
        with pytest.raises(error, match=f"(?s){message}"):
            pool.call(2, request("misbehave", how, 1))
        assert not any(map(psutil.pid_exists, first))
        pool.timeout_seconds = 120
        (second,) = pool.call(1, request("process_id"))
    assert second not in first and not psutil.pid_exists(second)
