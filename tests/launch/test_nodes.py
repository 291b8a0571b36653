"""Two nodes on this machine's loopback interface."""

import socket
from contextlib import ExitStack, contextmanager

import pytest

from tests.launch.commands import SMALL, WITH_FAULTS, launch, metrics, started, wait_until

JOB = (*SMALL, WITH_FAULTS, "train.steps=8", "parallel.nnodes=2", "parallel.master_addr=127.0.0.1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def two_nodes(folder, arguments_of, variables=None):
    port = f"parallel.master_port={free_port()}"
    variables = {"GLOO_SOCKET_IFNAME": "lo", **(variables or {})}
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(folder, *arguments_of(node), port, variables=variables))
            for node in range(2)
        ]


@pytest.mark.slow
def test_without_restarts_a_lost_node_ends_the_other_and_resume_goes_on(tmp_path, two_ranks_alone):
    def first_start(node):
        own = (f"parallel.node_rank={node}", f"dataset.cache_dir=cache{node}")
        own += ("train.max_restarts=0",)
        return (*JOB, *own, "dataset.no_shared_storage=true", "checkpoint.every=1", "run_dir=run")

    with two_nodes(tmp_path, first_start, {"HOLD": str(tmp_path)}) as (first, second):
        first.wait_for(lambda: len(list(tmp_path.glob("held-*"))) == 2)
        second.process.kill()
        wait_until(lambda: not second.processes(), seconds=20)
        (tmp_path / "go").touch()
        ended = first.ended()
    assert ended.status == 1 and "lost contact with another rank or node" in ended.stderr
    assert "Traceback" not in ended.output
    assert any((tmp_path / "cache0").iterdir()) and any((tmp_path / "cache1").iterdir())
    assert (tmp_path / "run/checkpoints/step_1").is_dir()
    speeds = metrics(tmp_path / "run", "tokens_per_s")[:1]

    # No node_rank this time: the rendezvous numbers the nodes.
    with two_nodes(tmp_path, lambda n: ("resume", "run", f"dataset.cache_dir=cache{n}")) as nodes:
        for ended in [node.ended() for node in nodes]:
            assert ended.status == 0, ended.output
    assert metrics(tmp_path / "run", "tokens_per_s")[:1] == speeds
    assert metrics(tmp_path / "run") == metrics(two_ranks_alone)


@pytest.mark.slow
def test_nodes_with_different_configs_are_told_the_difference(tmp_path):
    def arguments(node):
        return (*JOB, f"parallel.node_rank={node}", f"parallel.tensor={node + 1}", "run_dir=run")

    with two_nodes(tmp_path, arguments) as nodes:
        for ended in [node.ended() for node in nodes]:
            assert ended.status == 2, ended.output
            assert "parallel.tensor: 1 on rank 0, 2 on rank 1" in ended.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_several_nodes_need_an_address_and_a_free_port(tmp_path):
    assert "parallel.master_addr" in launch(tmp_path, "parallel.nnodes=2", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        own = ("parallel.node_rank=0", f"parallel.master_port={port}")
        assert f"port {port} is in use" in launch(tmp_path, *JOB, *own, status=2).stderr
