"""What a Slurm job asks for, and the batch script that asks for it."""

import logging
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.errors import ConfigError
from launcher.planning.host_memory import GIB, rank_host_bytes
from launcher.planning.plan import Plan, make_plan
from launcher.schema import Config

# The rank's own thread, autograd's, the collectives' and the one that writes checkpoints.
CORES_FOR_A_DEVICE = 4
FEWEST_CORES_WITH_DEVICES = 8
# On CPU a rank gets a core for each GiB of its plan, up to this many for the node.
MOST_CORES_FOR_THREADS = 16
# For the ranks' parent and for tokenising.
NODE_BYTES = 2 * GIB
MEMORY_MARGIN = 1.1

ASKED_FOR = {"cpu": "no accelerator", "cuda": "GPUs", "npu": "NPUs"}

# A line break would end an #SBATCH line and start a command, and sbatch drops a backslash.
BREAKS_A_LINE = re.compile(r"[\x00-\x1f\x7f\\]")
# What Slurm replaces in the path of a job's output.
OUTPUT_PATTERN = re.compile(r"%\d*[%AabJjNnrSstux]")

Settings = Mapping[str, Any]

log = logging.getLogger(__name__)


def _asked_devices(settings: Settings) -> list[str]:
    """Each kind of accelerator that the job asks for, or else only "cpu"."""
    asked = _asked(settings)
    resources = str(asked.get("gres") or "").lower()
    has_gpus = any(value for name, value in asked.items() if name.startswith("gpus"))
    kinds = {"npu": "npu" in resources, "cuda": has_gpus or "gpu" in resources}
    return [kind for kind, is_asked in kinds.items() if is_asked] or ["cpu"]


def job_needs(configs: Sequence[Config], settings: Settings) -> dict[str, int | None]:
    """`mem_gb` and `cpus_per_task` for the largest run, given the launcher's other settings.

    Each is None where the user asks for it in another way, since Slurm takes only one.
    """
    # `auto` is the device that the job will find, which the submitting machine need not have.
    found = _asked_devices(settings)[0]
    plans = [make_plan(c, found if c.train.device == "auto" else c.train.device) for c in configs]
    _warn_of_other_devices(plans, settings)
    memory = max(p.config.parallel.nproc * rank_host_bytes(p) for p in plans) + NODE_BYTES
    cores = max(map(_node_cores, plans)) / max(1, settings.get("tasks_per_node") or 1)
    asked = {name for name, value in _asked(settings).items() if value is not None}
    has_memory = asked & {"mem", "mem_per_cpu", "mem_per_gpu"}
    return {
        "mem_gb": None if has_memory else math.ceil(MEMORY_MARGIN * memory / GIB),
        "cpus_per_task": None if asked & {"cpus_per_gpu", "cpus_per_task"} else math.ceil(cores),
    }


def _warn_of_other_devices(plans: Sequence[Plan], settings: Settings) -> None:
    asked = _asked_devices(settings)
    named = " and ".join(ASKED_FOR[kind] for kind in asked)
    for device in {plan.device for plan in plans if [plan.device] != asked}:
        ranks = max(plan.config.parallel.nproc for plan in plans)
        log.warning(
            "train.device: the run uses %s, but the job asks for %s. Add %s",
            *(device.upper(), named, " ".join(_asking_for(device, ranks, settings))),
        )


def _asking_for(device: str, ranks: int, settings: Settings) -> list[str]:
    """Overrides that withdraw each request for other accelerators, and make the right one."""

    def asks_for_another(name: str, value: Any) -> bool:
        return bool(set(_asked_devices({name: value})) - {"cpu", device})

    extra = settings.get("additional_parameters") or {}
    own = {name: value for name, value in settings.items() if name != "additional_parameters"}
    changes = {name: "null" for name, value in own.items() if asks_for_another(name, value)}
    removed = [name for name, value in extra.items() if asks_for_another(name, value)]
    kept = {
        name: value for name, value in (own | extra).items() if name not in {*changes, *removed}
    }
    if _asked_devices(kept) != [device]:
        changes |= {"gres": f"npu:{ranks}"} if device == "npu" else {"gpus_per_node": str(ranks)}
    return [f"hydra.launcher.{name}={value}" for name, value in changes.items()] + [
        f"'~hydra.launcher.additional_parameters.{name}'" for name in removed
    ]


def _asked(settings: Settings) -> dict[str, Any]:
    """The settings, with those among them that go to sbatch under its own names."""
    parameters = settings.get("additional_parameters") or {}
    return {**settings, **{name.replace("-", "_"): value for name, value in parameters.items()}}


def _node_cores(plan: Plan) -> int:
    config = plan.config
    ranks, workers = config.parallel.nproc, config.dataset.workers
    asked = config.env.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdigit() else 0
    if plan.device != "cpu":
        return max(FEWEST_CORES_WITH_DEVICES, ranks * (max(threads, CORES_FOR_A_DEVICE) + workers))
    by_size = min(math.ceil(plan.memory.total / GIB), MOST_CORES_FOR_THREADS // ranks)
    return ranks * ((threads or max(1, by_size)) + workers)


def check_sbatch_values(settings: Settings, root: str) -> None:
    """Refuses what sbatch would not read as it is meant. The job's output goes under `root`."""
    # Those of `setup` are commands by design.
    texts = {
        f"hydra.launcher.{name}": [value] for name, value in settings.items() if name != "setup"
    }
    additional = settings.get("additional_parameters") or {}
    texts["hydra.launcher.additional_parameters"] = [*additional, *additional.values()]
    texts["run_dir"] = [os.path.abspath(root), os.path.realpath(root)]
    problems = {}
    for key, values in texts.items():
        for text in map(str, values):
            if found := BREAKS_A_LINE.search(text) or (
                key == "run_dir" and OUTPUT_PATTERN.search(text)
            ):
                problems[key] = f"{key}: an #SBATCH line cannot hold the {found[0]!r} in {text!r}."
    if problems:
        raise ConfigError(problems.values())


def passing_on_cores(settings: Settings) -> str | None:
    """A line for the script. In Slurm 22.05 and 23.02, srun ignores sbatch's --cpus-per-task."""
    cores = _asked(settings).get("cpus_per_task")
    return f"export SRUN_CPUS_PER_TASK={shlex.quote(str(cores))}" if cores else None


def batch_script(settings: Settings, jobs: int) -> str:
    """What submitit would hand to sbatch for these `hydra.launcher` settings."""
    from submitit import SlurmExecutor

    class Anywhere(SlurmExecutor):
        """Needs no Slurm on this machine."""

        @classmethod
        def affinity(cls) -> int:
            return 1

    executor = Anywhere(settings["submitit_folder"])
    not_for_sbatch = ("_target_", "submitit_folder", "max_num_timeout")
    given = {k: v for k, v in settings.items() if v is not None and k not in not_for_sbatch}
    executor.update_parameters(**executor._convert_parameters(given))
    if jobs > 1:
        executor.parameters["map_count"] = jobs
    return executor._make_submission_file_text(executor._submitit_command_str, "")
