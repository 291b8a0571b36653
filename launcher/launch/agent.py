"""Prepares a node's inputs, and starts its ranks through torch's elastic launcher.

It is a process of its own, with the stop signals blocked. So the parent never imports torch, and
the parent alone decides when ranks save and when they are killed.
"""

import ipaddress
import logging
import math
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.errors import first_line
from launcher.launch.cluster import find_placement
from launcher.launch.job import Failure, Job, publish
from launcher.launch.meeting import mark_as_used, wait_while_used
from launcher.launch.messages import log_to_terminal
from launcher.launch.preflight import preflight
from launcher.launch.processes import PARENT_VARIABLE, end_with_parent

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"


def _is_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _seconds_to_meet(job: Job) -> int:
    train, seconds = job.values["train"], job.values["parallel"]["timeout_minutes"] * 60
    # No node returns to a job of Slurm's.
    nodes_may_return = job.may_restart and job.rank_opens_folder and find_placement() is None
    if nodes_may_return and job.history.restarts:
        ends_at = job.history.started_at + 60 * (train["time_limit_minutes"] or math.inf)
        seconds = max(seconds, min((1 + train["max_restarts"]) * seconds, ends_at - time.time()))
    elif nodes_may_return:
        # If this one is returning, the others may need their whole timeout to notice its loss.
        seconds *= 2
    return max(1, round(seconds))


def _mark_once_met(address: str, port: int, scratch: Path) -> None:
    while not any(scratch.glob("*.pid.json")):
        time.sleep(0.1)
    mark_as_used(address, port)


def _launch(parallel: dict[str, Any], scratch: Path, seconds: int) -> None:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.disable(logging.ERROR)
    nodes = parallel["nnodes"]
    address, port = parallel["master_addr"] or LOOPBACK, parallel["master_port"]
    node_rank = parallel["node_rank"] if nodes > 1 else 0
    if nodes == 1 and port is None:
        # The rendezvous shares this server, so no other run can take the port in between.
        server = TCPStore(address, 0, is_master=True, multi_tenant=True, wait_for_workers=False)
        port = server.port
    port = port or DEFAULT_PORT
    if nodes > 1 and node_rank != 0:
        wait_while_used(address, port, seconds)
    if nodes > 1 and node_rank in (0, None):
        threading.Thread(target=_mark_once_met, args=(address, port, scratch), daemon=True).start()
    host = f"[{address}]" if ":" in address else address
    config = LaunchConfig(
        min_nodes=nodes,
        max_nodes=nodes,
        nproc_per_node=parallel["nproc"],
        logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "elastic")),
        run_id="launcher",
        rdzv_backend="c10d" if node_rank is None else "static",
        rdzv_endpoint=f"{host}:{port}",
        rdzv_configs={
            "rank": node_rank,
            **dict.fromkeys(("timeout", "join_timeout", "read_timeout"), seconds),
        },
        local_addr=address if _is_loopback(address) else None,
        max_restarts=0,
        monitor_interval=0.05,
    )
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    elastic_launch(config, sys.executable)("-P", "-m", "launcher.launch.rank", str(scratch))


def _rendezvous_failure(error: Exception, parallel: dict[str, Any]) -> Failure:
    port = parallel["master_port"] or DEFAULT_PORT
    if "EADDRINUSE" in str(error) or "address already in use" in str(error).lower():
        return Failure("user", [f"parallel.master_port: port {port} is in use. Pick another"])
    reason = first_line(error)
    if parallel["nnodes"] == 1:
        return Failure("training", [f"the ranks could not be started: {reason}"])
    message = (
        f"the {parallel['nnodes']} nodes did not meet at {parallel['master_addr']}:{port} in the "
        f"time that parallel.timeout_minutes gives them. Start the same command on each."
        f"\n({reason})"
    )
    return Failure("training", [message])


def report(
    error: Exception, parallel: dict[str, Any], scratch: Path, may_pass: bool = False
) -> None:
    """Tell the parent why the elastic launcher gave up. `may_pass` is of a failed rendezvous."""
    if (failures := getattr(error, "failures", None)) is not None:
        statuses = {rank: failure.exitcode for rank, failure in failures.items()}
        publish(scratch / "agent.statuses.json", statuses)
        return
    if any(scratch.glob("*.pid.json")):
        reason = f"{type(error).__name__}: {first_line(error)}"
        failure = Failure(
            "contact", [f"the elastic agent that started the ranks failed while they ran: {reason}"]
        )
    else:
        failure = _rendezvous_failure(error, parallel)
        if may_pass:
            failure = Failure("contact", [f"the ranks could not meet again: {first_line(error)}"])
    publish(scratch / "agent.failure.json", asdict(failure))


def main(scratch: Path) -> None:
    end_with_parent(int(os.environ[PARENT_VARIABLE]))
    job = Job.read(scratch)
    parallel = job.values["parallel"]
    log_to_terminal(job.log_level)
    seconds = _seconds_to_meet(job)
    deadline = time.monotonic() + seconds
    try:
        if (failure := preflight(job)) is None:
            _launch(parallel, scratch, seconds)
        else:
            publish(scratch / "agent.failure.json", asdict(failure))
    except Exception as error:
        # Before its time is up, a rendezvous fails because a node was lost in the middle of it.
        report(error, parallel, scratch, bool(job.history.restarts) and time.monotonic() < deadline)
    # Unloading torch would only add to the time that the user waits.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
