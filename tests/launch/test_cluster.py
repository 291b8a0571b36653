import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import Config
from launcher.errors import UserError
from launcher.launch.cluster import find_placement, first_host, place, placed_config
from launcher.launch.processes import rank_variables


def slurm_step(tasks, nodes, task):
    values = {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes, "PROCID": task, "STEP_ID": 0}
    values |= {"LOCALID": task % (tasks // nodes), "STEP_NODELIST": "gpu[07-08]", "JOB_ID": 41}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def test_a_task_for_each_rank_is_that_rank():
    placement = find_placement(slurm_step(tasks=8, nodes=2, task=5))
    assert placement.keys == {"parallel.nproc": 4, "parallel.nnodes": 2}
    assert placement.rank_variables == {
        "RANK": "5",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "8",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu07",
        "MASTER_PORT": "20041",
    }


def test_a_task_for_each_node_starts_that_nodes_ranks(monkeypatch):
    for name, value in slurm_step(tasks=2, nodes=2, task=1).items():
        monkeypatch.setenv(name, value)
    assert not find_placement().rank_variables
    parallel = placed_config(Config(parallel={"nproc": 4})).parallel
    assert (parallel.world_size, parallel.node_rank, parallel.master_addr) == (8, 1, "gpu07")

    problems = []
    values = {"parallel": {"nnodes": 3, "master_addr": "fast0"}}
    placed = place(values, ["parallel.nnodes", "parallel.master_addr"], problems)
    assert problems == [
        "parallel.nnodes: 3, but Slurm made it 2. Leave the key out, or make the two agree."
    ]
    assert placed["parallel"]["master_addr"] == "fast0"


def test_a_batch_script_or_a_shell_in_an_allocation_is_no_rank():
    assert find_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None
    assert find_placement({**slurm_step(8, 2, 0), "SLURM_PTY_PORT": "1"}) is None
    assert find_placement({**slurm_step(8, 2, 0), "SLURM_STEP_ID": "4294967290"}) is None


def test_wrong_variables_are_a_user_error():
    with pytest.raises(UserError, match="unequal"):
        find_placement({**slurm_step(8, 2, 0), "SLURM_STEP_TASKS_PER_NODE": "5,3"})
    with pytest.raises(UserError, match="MASTER_ADDR"):
        find_placement({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"})


@given(
    st.lists(
        st.from_regex(r"[a-z]{1,3}-?(\[0[1-4](-0[5-9])?(,1[0-9])?\])?", fullmatch=True), min_size=1
    )
)
def test_the_first_host_is_the_one_that_submitit_finds(groups):
    from submitit.slurm.slurm import _parse_node_list

    assert first_host(",".join(groups)) == _parse_node_list(",".join(groups))[0]


def test_the_users_thread_count_wins():
    assert "OMP_NUM_THREADS" not in rank_variables(Config(), {"OMP_NUM_THREADS": "7"})
    config = Config(env={"OMP_NUM_THREADS": 3})
    assert rank_variables(config, {"OMP_NUM_THREADS": "7"})["OMP_NUM_THREADS"] == "3"
