"""Where this process stands when torchrun, Slurm or submitit started it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.errors import UserError
from launcher.launch.refilling import validate_refilling
from launcher.options.traits import ADDRESS
from launcher.options.values import Values, get_key, with_keys
from launcher.schema import Config, keys_with

# Slurm numbers its batch, extern and interactive steps from here. They start no tasks.
FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Placement:
    started_by: str
    # The config keys that follow from it.
    keys: dict[str, Any]
    # Set when this process is itself one rank, and not the parent of its node's ranks.
    rank_variables: dict[str, str] = field(default_factory=dict)

    @property
    def is_first(self) -> bool:
        return int(self.rank_variables.get("RANK", self.keys.get("parallel.node_rank", 0))) == 0


def find_placement(environment: Mapping[str, str] = os.environ) -> Placement | None:
    try:
        return _torchrun(environment) or _slurm(environment) or _submitit_local(environment)
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"the variables that give this process its rank are incomplete or wrong: {error}"
        ) from error


def is_repeated_command(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether Slurm has requeued this job, or torchrun has restarted its ranks."""
    counts = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
    return any(environment.get(name, "0") not in ("", "0") for name in counts)


def _torchrun(environment: Mapping[str, str]) -> Placement | None:
    if not all(name in environment for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
        return None
    world_size = int(environment["WORLD_SIZE"])
    local_ranks = int(environment.get("LOCAL_WORLD_SIZE", world_size))
    return _one_rank(
        "torchrun",
        int(environment["RANK"]),
        int(environment["LOCAL_RANK"]),
        world_size,
        int(environment.get("GROUP_WORLD_SIZE", world_size // local_ranks)),
        environment["MASTER_ADDR"],
        int(environment["MASTER_PORT"]),
    )


def _slurm(environment: Mapping[str, str]) -> Placement | None:
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    step = int(environment.get("SLURM_STEP_ID", 0))
    is_shell = "SLURM_PTY_PORT" in environment or not 0 <= step < FIRST_SPECIAL_SLURM_STEP
    if tasks == 1 or is_shell:
        return None
    nodes = int(environment["SLURM_STEP_NUM_NODES"])
    if "," in environment.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise UserError("Slurm put unequal numbers of tasks on the nodes. Use --ntasks-per-node")
    head = first_host(environment["SLURM_STEP_NODELIST"]) if nodes > 1 else "127.0.0.1"
    address = environment.get("MASTER_ADDR", head)
    port = int(environment.get("MASTER_PORT", _port_of(int(environment["SLURM_JOB_ID"]), step)))
    rank = int(environment["SLURM_PROCID"])
    if tasks > nodes:
        local_rank = int(environment["SLURM_LOCALID"])
        return _one_rank("Slurm", rank, local_rank, tasks, nodes, address, port)
    keys = {"nnodes": nodes, "node_rank": rank, "master_addr": address, "master_port": port}
    return Placement("Slurm", {f"parallel.{name}": value for name, value in keys.items()})


def _submitit_local(environment: Mapping[str, str]) -> Placement | None:
    tasks = int(environment.get("SUBMITIT_LOCAL_NTASKS", 1))
    if tasks == 1:
        return None
    rank = int(environment["SUBMITIT_LOCAL_GLOBALID"])
    port = _port_of(int(environment["SUBMITIT_LOCAL_JOB_ID"]), 0)
    return _one_rank("submitit", rank, rank, tasks, 1, "127.0.0.1", port)


def _one_rank(
    started_by: str, rank: int, local_rank: int, tasks: int, nodes: int, address: str, port: int
) -> Placement:
    if tasks % nodes:
        raise UserError(
            f"{started_by} started {tasks} ranks on {nodes} nodes. Start the same number on each "
            "node"
        )
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": tasks,
        "LOCAL_WORLD_SIZE": tasks // nodes,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    keys = {"parallel.nproc": tasks // nodes, "parallel.nnodes": nodes}
    return Placement(started_by, keys, {name: str(value) for name, value in variables.items()})


def _port_of(job: int, step: int) -> int:
    """The same on all of a job's nodes, and below the ports that the kernel hands out."""
    return 20000 + (job + 1009 * step) % 9000


def first_host(node_list: str) -> str:
    """gpu[07-09,12],login1 starts with gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def place(values: Values, given: Iterable[str], problems: list[str]) -> Values:
    """Fill in the layout that was started. A `given` key that contradicts it is a problem."""
    placement, given = find_placement(), tuple(given)
    if placement is None:
        return values
    changes = {}
    for key, actual in placement.keys.items():
        asked = get_key(values, key) if key in given else None
        if asked is None:
            changes[key] = actual
        elif asked != actual and key not in keys_with(ADDRESS):
            problems.append(
                f"{key}: {asked}, but {placement.started_by} made it {actual}. Leave the key out, "
                "or make the two agree."
            )
    return with_keys(values, changes)


def placed_config(config: Config) -> Config:
    """A finished Config, fitted to the layout that was started."""
    placement = find_placement()
    if placement is None:
        return config
    values = place(config.model_dump(mode="json"), keys_with(ADDRESS), [])
    return validate_refilling(values, config.implied, placement.keys)
